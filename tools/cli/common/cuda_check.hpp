#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

#include <gradsync/stream.hpp>

namespace gradsync::cli {

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
}

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }

}  // namespace gradsync::cli
