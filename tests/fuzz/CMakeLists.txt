# The host half of the library, built for libFuzzer. ./run drives it.
cmake_minimum_required(VERSION 3.24...4.1)
project(bitfold_fuzz LANGUAGES CXX)

set(root ${PROJECT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 17)
add_compile_options(-O1 -gline-tables-only -Wno-psabi -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${root}/include ${root}/csrc)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "/csrc/cuda/")
add_library(library STATIC ${sources})
# Tracing comparisons helps to get past the validator, and only slows the rest.
list(FILTER sources EXCLUDE REGEX "/validate.cpp$")
set_source_files_properties(${sources} decode.cpp pack.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize-coverage=trace-cmp)

add_executable(validate validate.cpp mutate.cpp)
add_executable(decode decode.cpp mutate.cpp)
add_executable(pack pack.cpp)
foreach(target validate decode pack)
  target_link_libraries(${target} PRIVATE library)
endforeach()
