#include "comm/address.hpp"

#if GRADSYNC_HAS_CUDA
#include "comm/cuda/runtime.hpp"
#include "comm/refuse.hpp"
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
    refuse("{}: {} is said to be on CUDA device {}, but is not CUDA's memory", call, buffer.data, device);
  }
  if (found.type == cudaMemoryTypeDevice && found.device != device) {
    refuse("{}: {} is said to be on CUDA device {}, but is on device {}", call, buffer.data, device, found.device);
  }
#endif
}

}  // namespace gradsync::detail
