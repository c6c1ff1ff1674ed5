cmake_minimum_required(VERSION 3.18)
project(wrapper_test CXX)

find_package(gradsync REQUIRED)
find_package(GTest REQUIRED)
include("${CMAKE_CURRENT_SOURCE_DIR}/../../../tools/examples/libtorch/torch_cpu.cmake")

add_executable(wrapper_test wrapper_test.cpp)
target_link_libraries(wrapper_test PRIVATE gradsync::gradsync torch GTest::gtest_main)
# CMake would otherwise treat gradsync's headers as the system's, and hide their warnings.
set_target_properties(gradsync::gradsync PROPERTIES IMPORTED_NO_SYSTEM ON)
target_compile_options(wrapper_test PRIVATE -Wall -Wextra -Wpedantic -Werror)
