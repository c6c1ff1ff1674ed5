#include "comm/device/transfer.hpp"

#include <cstring>
#include <stdexcept>

#include "comm/device/current_stream.hpp"
#if GRADSYNC_HAS_CUDA
#include "comm/device/cuda/runtime.hpp"
#endif

namespace gradsync::detail {

void copy_bytes(void* to, const void* from, std::size_t size_bytes, Device device) {
  if (size_bytes == 0) return;
  if (device.is_host()) {
    std::memcpy(to, from, size_bytes);
    return;
  }
#if GRADSYNC_HAS_CUDA
  const cuda::DeviceScope scope(device);
  cuda::check(cudaMemcpyAsync(to, from, size_bytes, cudaMemcpyDefault, cuda::native(current_stream(device))),
              "cudaMemcpyAsync");
#endif
}

void wait_for_current_stream([[maybe_unused]] Device device, [[maybe_unused]] Timeout timeout) {
#if GRADSYNC_HAS_CUDA
  if (device.is_host()) return;
  const cuda::DeviceScope scope(device);
  cuda::Event event;
  event.record(current_stream(device));
  if (!poll_until(Clock::now() + timeout, [&] { return event.reached(); }))
    throw std::runtime_error("the device does not respond");
#endif
}

void wait_for_device([[maybe_unused]] Device device, [[maybe_unused]] Timeout timeout) {
#if GRADSYNC_HAS_CUDA
  const auto wait = [device] {
    const cuda::DeviceScope scope(device);
    cuda::check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  };
  if (!device.is_host() && !run_until(Clock::now() + timeout, wait))
    throw std::runtime_error("the device does not respond");
#endif
}

}  // namespace gradsync::detail
