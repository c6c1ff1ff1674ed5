#pragma once

#include "comm/device/cuda/runtime.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail::cuda {

/// Zeroes device memory on a stream of its own, so that it waits for nothing else, and returns when that is done.
inline void zero_now(void* data, std::size_t size_bytes, const Context& context) {
  const OwnedStream stream;
  check(cudaMemsetAsync(data, 0, size_bytes, stream.get()), "cudaMemsetAsync");
  const Wait wait = context.wait({"allocate"});
  if (!wait.until([&] { return stream.idle(); })) {
    wait.time_out(fmt::format("the device of rank {} does not respond", context.rank), {context.rank});
  }
}

inline std::shared_ptr<void> allocate_zeroed(std::size_t size_bytes, const Context& context) {
  const DeviceScope scope(context.device);
  const OutsideCapture outside;
  auto memory = allocate_device(size_bytes, context.device, context.timeout);
  zero_now(memory.get(), size_bytes, context);
  return memory;
}

}  // namespace gradsync::detail::cuda
