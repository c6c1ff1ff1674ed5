// Helpers for the simulator's own tests.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <future>

#include "tests/sim/setting.hpp"

namespace gradsync::sim {

template <class Result>
bool stays_blocked(const std::future<Result>& call) {
  return call.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout;
}

/// An array on the current device. The host can access it directly, because the device is simulated.
template <class T>
class DeviceArray {
 public:
  DeviceArray(std::size_t count, T value) {
    cudaMalloc(&data_, count * sizeof(T));
    std::fill_n(data(), count, value);
  }
  ~DeviceArray() { cudaFree(data_); }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;

  [[nodiscard]] T* data() const { return static_cast<T*>(data_); }

 private:
  void* data_ = nullptr;
};

}  // namespace gradsync::sim
