cmake_minimum_required(VERSION 3.24...4.1)

file(STRINGS src/bitfold/__init__.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(bitfold VERSION ${version} LANGUAGES CXX)

set(BITFOLD_CUDA "" CACHE STRING "auto, off, all, or compute capabilities such as 80,90. Default: $BITFOLD_CUDA, or auto")
set(BITFOLD_KERNELS "" CACHE PATH "For Windows: the folder of a Linux build, whose device code it takes")
option(BITFOLD_WERROR "Treat warnings as errors" OFF)
option(BITFOLD_AS_RTX4090 "For tests: only Ampere's PTX, and any GPU is taken for an RTX 4090" OFF)

include(cmake/examples.cmake)

# scripts/release puts libraries from several toolchains into one wheel.
if(BITFOLD_PREBUILT)
  install(DIRECTORY "${BITFOLD_PREBUILT}/" DESTINATION . USE_SOURCE_PERMISSIONS)
  return()
endif()

if(MSVC)
  message(FATAL_ERROR "MSVC cannot compile Bitfold. On Windows, install the win_amd64 wheel or the C archive of a release.")
endif()

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/cuda.cmake)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "/csrc/cuda/")
add_library(bitfold SHARED ${sources})
add_library(bitfold::bitfold ALIAS bitfold)
target_include_directories(bitfold
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE csrc)
target_link_libraries(bitfold PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(bitfold PROPERTIES
  CXX_STANDARD 17 CXX_STANDARD_REQUIRED ON CXX_EXTENSIONS OFF
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
  COMPILE_WARNING_AS_ERROR ${BITFOLD_WERROR})
# No contraction, or results would depend on the compiler's choice of fused multiply-adds.
target_compile_options(bitfold PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-psabi;-ffp-contract=off>")

# Hidden visibility alone would still export the standard library's templates.
if(APPLE)
  target_link_options(bitfold PRIVATE "LINKER:-exported_symbol,_bitfold_*")
elseif(WIN32)
  # GCC spills AVX registers as if the stack were aligned for them, and on Windows it is not.
  target_compile_options(bitfold PRIVATE -Wa,-muse-unaligned-vector-move)
  target_link_options(bitfold PRIVATE -static "LINKER:--output-def,${PROJECT_BINARY_DIR}/bitfold.def")
  set_target_properties(bitfold PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
  install(FILES "${PROJECT_BINARY_DIR}/bitfold.def" DESTINATION lib)
else()
  # nodelete: the thread pool's workers outlive a dlclose.
  target_link_options(bitfold PRIVATE
    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map" "LINKER:-z,nodelete" "LINKER:--no-undefined")
endif()

bitfold_add_cuda(bitfold)
include(cmake/install.cmake)
