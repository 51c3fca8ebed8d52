# Decides which GPUs to build for and finds nvcc. bitfold_add_cuda(target) then adds the CUDA back end, if any.

# Sets `out` to the supported compute capabilities of this machine's GPUs.
function(bitfold_detect_gpus out)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 30)
  set(found "")
  if(NOT failed)
    string(REGEX MATCHALL "([1-9][0-9]|[89])\\.[0-9]" found "${listing}")
    list(TRANSFORM found REPLACE "\\." "")
  endif()
  set(${out} "${found}" PARENT_SCOPE)
endfunction()

# packaging/bitfold_build.py looks in the same places, and sets CUDACXX if it had to bring an nvcc.
function(bitfold_find_nvcc)
  if(CMAKE_CUDA_COMPILER)
    return()
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "")
  else()
    find_program(nvcc nvcc PATHS /usr/local/cuda/bin NO_CACHE NO_CMAKE_PATH NO_CMAKE_SYSTEM_PATH)
    if(nvcc)
      set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "")
    endif()
  endif()
endfunction()

# All of the back end but its .cu files.
function(bitfold_add_cuda_host target)
  file(GLOB_RECURSE host_side CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/cuda/*.cpp")
  target_sources(${target} PRIVATE ${host_side})
  list(TRANSFORM cuda_includes PREPEND -isystem OUTPUT_VARIABLE toolkit_folders)
  set_source_files_properties(${host_side} PROPERTIES COMPILE_OPTIONS "${toolkit_folders}")
  list(JOIN cuda_targets "," built_for)
  target_compile_definitions(${target} PRIVATE BITFOLD_WITH_CUDA=1)
  set_source_files_properties("${PROJECT_SOURCE_DIR}/csrc/api/devices.cpp" PROPERTIES
    COMPILE_DEFINITIONS "BITFOLD_BUILT_FOR=${built_for};BITFOLD_PTX_FOR=${cuda_ptx}")
endfunction()

if(WIN32 AND BITFOLD_KERNELS)
  include("${CMAKE_CURRENT_LIST_DIR}/cuda_windows.cmake")
  return()
endif()

set(cuda_choice "${BITFOLD_CUDA}")
if(cuda_choice STREQUAL "")
  set(cuda_choice "$ENV{BITFOLD_CUDA}")
endif()
string(TOLOWER "${cuda_choice}" cuda_choice)
if(BITFOLD_AS_RTX4090)
  set(cuda_choice 89)
elseif(cuda_choice STREQUAL "")
  set(cuda_choice auto)
endif()
if(NOT cuda_choice MATCHES "^(auto|off|all|(8[0-9]|90|1[0-9][0-9])([,;](8[0-9]|90|1[0-9][0-9]))*)$")
  message(FATAL_ERROR "BITFOLD_CUDA is '${cuda_choice}'. Use auto, off, all, or capabilities from 80 up, such as 80,90.")
endif()

if(NOT cuda_choice STREQUAL "off" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  bitfold_find_nvcc()
endif()
if(cuda_choice STREQUAL "off" OR (cuda_choice STREQUAL "auto" AND NOT CMAKE_CUDA_COMPILER))
  message(STATUS "Bitfold: building for the CPU only")
  function(bitfold_add_cuda target)
    target_compile_definitions(${target} PRIVATE BITFOLD_WITH_CUDA=0)
  endfunction()
  return()
elseif(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "BITFOLD_CUDA=${cuda_choice} needs Linux and nvcc. Set CUDACXX to nvcc, or BITFOLD_CUDA=off.")
endif()

set(CMAKE_CUDA_ARCHITECTURES OFF)  # they differ from file to file
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # csrc/cuda/common talks to the driver
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.5)  # the kernels are untried with any older
  message(FATAL_ERROR "Bitfold needs nvcc 12.5 or later, and ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}. "
    "Set CUDACXX to a newer one, install a release wheel, or set BITFOLD_CUDA=off to use the CPU only.")
endif()

if(cuda_choice STREQUAL "auto")
  bitfold_detect_gpus(cuda_targets)
elseif(NOT cuda_choice STREQUAL "all")
  string(REPLACE "," ";" cuda_targets "${cuda_choice}")
endif()
set(cuda_ptx FALSE)
if(NOT cuda_targets)  # with no GPU here, this may be an image that meets its GPU later
  set(cuda_targets 80 86 89 90 100 120)
  set(cuda_ptx TRUE)  # for GPUs later than any listed
endif()
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE cuda_known COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" cuda_known "${cuda_known}")
include("${CMAKE_CURRENT_LIST_DIR}/cuda_targets.cmake")
bitfold_fit_targets(cuda_targets cuda_ptx "${cuda_known}")
message(STATUS "Bitfold: building for the CPU and for compute capabilities ${cuda_targets}")

set(cuda_includes "${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}")
# What cuda_windows.cmake needs to know of this build.
file(CONFIGURE OUTPUT kernels.cmake @ONLY CONTENT [[
set(cuda_targets "@cuda_targets@")
set(cuda_ptx @cuda_ptx@)
set(cuda_includes "@cuda_includes@")
set(cuda_objects "@PROJECT_BINARY_DIR@/CMakeFiles/bitfold.dir")
]])

function(bitfold_add_cuda target)
  # A generation shares one pass through the compiler's front end.
  set(hopper_only -gencode=arch=compute_90a,code=compute_90a)  # never run, so not worth assembling
  set(common "")
  foreach(capability IN LISTS cuda_targets)
    if(capability LESS 90)
      list(APPEND common -gencode=arch=compute_80,code=sm_${capability})
    elseif(capability EQUAL 90)
      set(hopper_only -gencode=arch=compute_90a,code=sm_90a)
      list(APPEND common ${hopper_only})
    else()
      list(APPEND common -gencode=arch=compute_100,code=sm_${capability})
    endif()
  endforeach()
  if(cuda_ptx)
    list(APPEND common -gencode=arch=compute_${cuda_ptx},code=compute_${cuda_ptx})
  endif()
  if(BITFOLD_AS_RTX4090)
    set(common -gencode=arch=compute_80,code=compute_80)
    set_source_files_properties("${PROJECT_SOURCE_DIR}/csrc/cuda/common/device.cpp" PROPERTIES
      COMPILE_DEFINITIONS BITFOLD_AS_RTX4090)
  endif()

  file(GLOB_RECURSE kernels CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu")
  target_sources(${target} PRIVATE ${kernels})
  foreach(kernel IN LISTS kernels)
    if(kernel MATCHES "/sm90_[^/]*\\.cu$")
      set_source_files_properties("${kernel}" PROPERTIES COMPILE_OPTIONS "${hopper_only}")
    else()
      set_source_files_properties("${kernel}" PROPERTIES COMPILE_OPTIONS "${common}")
    endif()
  endforeach()

  bitfold_add_cuda_host(${target})
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
  set_target_properties(${target} PROPERTIES
    CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON CUDA_VISIBILITY_PRESET hidden
    CUDA_COMPILER_LAUNCHER "sh;${PROJECT_SOURCE_DIR}/cmake/strict-ptxas.sh")
endfunction()
