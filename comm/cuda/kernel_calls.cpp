#include "comm/cuda/kernel_calls.hpp"

namespace gradsync::detail::cuda {

kernels::Type kernel_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return kernels::Type::f64;
    case DType::f32: return kernels::Type::f32;
    case DType::f16: return kernels::Type::f16;
    case DType::bf16: return kernels::Type::bf16;
    default: return kernels::Type::byte;
  }
}

void copy_segments(std::span<const Segment> segments, DType dtype, Stream stream, kernels::Transform transform) {
  // An unscaled copy moves bits verbatim, so an integer can travel as the floating-point type of its width.
  if (dtype == DType::i64) dtype = DType::f64;
  if (dtype == DType::i32) dtype = DType::f32;
  transform.from = transform.to = kernel_type(dtype);
  check(kernels::copy_segments(segments, transform, native(stream)), "the copy kernel");
}

std::shared_ptr<void> allocate_zeroed(std::size_t size_bytes, const Context& context) {
  const DeviceScope scope(context.device);
  auto memory = allocate_device(size_bytes, context.device, context.timeout);
  const OwnedStream stream;
  check(cudaMemsetAsync(memory.get(), 0, size_bytes, stream.get()), "cudaMemsetAsync");
  const Wait wait = context.wait({"allocate"});
  if (!wait.until([&] { return stream.idle(); })) {
    wait.time_out(fmt::format("the device of rank {} does not respond", context.rank), {context.rank});
  }
  return memory;
}

}  // namespace gradsync::detail::cuda
