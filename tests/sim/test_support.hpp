// For the simulator's own tests.
#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>

namespace gradsync::sim {

template <class Result>
bool stays_blocked(const std::future<Result>& call) {
  return call.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout;
}

/// Changes one of the simulator's controls for a scope.
template <class T>
class Setting {
 public:
  Setting(std::atomic<T>& control, T value) : control_(control), before_(control.exchange(value)) {}
  ~Setting() { control_ = before_; }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;

 private:
  std::atomic<T>& control_;
  T before_;
};

/// On the current device, whose memory the host can touch.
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
