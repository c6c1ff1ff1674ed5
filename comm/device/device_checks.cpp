#include "comm/device/device_checks.hpp"

#if GRADSYNC_HAS_CUDA
#include "comm/base/reject.hpp"
#include "comm/device/cuda/runtime.hpp"
#endif

namespace gradsync::detail {

void check_address([[maybe_unused]] std::string_view call, const Buffer& buffer) {
  if (buffer.device.is_host() || buffer.count == 0) return;
#if GRADSYNC_HAS_CUDA
  const int device = buffer.device.index();
  cudaPointerAttributes found{};
  try {
    const cuda::DeviceScope scope(buffer.device);
    cuda::check(cudaPointerGetAttributes(&found, buffer.data), "cudaPointerGetAttributes");
  } catch (const std::runtime_error&) {
    return;  // The device is broken, which the operation itself will report as the group's failure.
  }
  if (found.type == cudaMemoryTypeUnregistered) {
    reject("{}: {} is said to be on CUDA device {}, but is not CUDA's memory", call, buffer.data, device);
  }
  if (found.type == cudaMemoryTypeDevice && found.device != device) {
    reject("{}: {} is said to be on CUDA device {}, but is on device {}", call, buffer.data, device, found.device);
  }
#endif
}

int count_gpus() {
#if GRADSYNC_HAS_CUDA
  if (int count = 0; cudaGetDeviceCount(&count) == cudaSuccess) return count;
#endif
  return 0;
}

Device chosen_device() {
#if GRADSYNC_HAS_CUDA
  int index = 0;
  if (count_gpus() > 0 && cuda::thread_has_context() && cudaGetDevice(&index) == cudaSuccess)
    return Device::cuda(index);
#endif
  return Device::host();
}

bool is_captured([[maybe_unused]] Device device, [[maybe_unused]] Stream stream) {
#if GRADSYNC_HAS_CUDA
  // CUDA's default stream cannot be captured.
  if (device.is_host() || stream == Stream()) return false;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  try {
    const cuda::DeviceScope scope(device);
    cuda::check(cudaStreamIsCapturing(cuda::native(stream), &status), "cudaStreamIsCapturing");
  } catch (const std::runtime_error&) {
    return false;  // The device is broken, which the operation itself will report as the group's failure.
  }
  return status != cudaStreamCaptureStatusNone;
#else
  return false;
#endif
}

}  // namespace gradsync::detail
