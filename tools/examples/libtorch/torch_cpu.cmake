# Defines the target `torch` as the CPU part of the libtorch in CMAKE_PREFIX_PATH. It stands in for
# find_package(Torch), which rejects a CUDA build of PyTorch on a machine without the CUDA Toolkit.
find_path(TORCH_HEADERS torch/csrc/api/include/torch/torch.h REQUIRED)
find_library(TORCH_CPU_LIBRARY torch_cpu REQUIRED)
find_library(TORCH_C10_LIBRARY c10 REQUIRED)

add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE "${TORCH_HEADERS}" "${TORCH_HEADERS}/torch/csrc/api/include")
target_link_libraries(torch INTERFACE "${TORCH_CPU_LIBRARY}" "${TORCH_C10_LIBRARY}")
target_compile_features(torch INTERFACE cxx_std_20)
