cmake_minimum_required(VERSION 3.18)
project(cnn CXX)

option(CPU_ONLY "Use only the CPU part of libtorch, which needs no CUDA Toolkit" OFF)

find_package(gradsync 0.2 REQUIRED)
if(CPU_ONLY)
  include(torch_cpu.cmake)
else()
  find_package(Torch REQUIRED)
  # The linker must find the NCCL of PyTorch's wheel, and not an older one in the CUDA Toolkit's folder.
  add_link_options("LINKER:-rpath-link,${TORCH_INSTALL_PREFIX}/../nvidia/nccl/lib")
endif()
add_executable(parallel parallel.cpp)
target_link_libraries(parallel PRIVATE gradsync::gradsync torch)

add_executable(single single.cpp)
target_link_libraries(single PRIVATE torch)
