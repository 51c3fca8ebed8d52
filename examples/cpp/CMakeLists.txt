cmake_minimum_required(VERSION 3.16...4.1)
project(bitfold_example LANGUAGES CXX)

find_package(bitfold 0.1 REQUIRED)
add_executable(multiply multiply.cpp)
target_compile_features(multiply PRIVATE cxx_std_17)
target_link_libraries(multiply PRIVATE bitfold::bitfold)
