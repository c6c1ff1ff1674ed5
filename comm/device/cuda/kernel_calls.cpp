#include "comm/device/cuda/kernel_calls.hpp"

#include <array>

namespace gradsync::detail::cuda {
namespace {

constexpr std::size_t kCachedEntries = 24576;
constexpr std::size_t kTableBytes = kCachedEntries * sizeof(kernels::Entry);

void launch_copy(std::span<const Segment> segments, DType from, DType to, kernels::Transform transform,
                 const kernels::Queue& queue) {
  // An unscaled copy moves bits verbatim, so an integer can travel as the floating-point type of its width.
  if (from == DType::i64) from = to = DType::f64;
  if (from == DType::i32) from = to = DType::f32;
  transform.from = kernel_type(from);
  transform.to = kernel_type(to);
  check(kernels::copy_segments(segments, transform, queue), "the copy kernel");
}

}  // namespace

kernels::Type kernel_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return kernels::Type::f64;
    case DType::f32: return kernels::Type::f32;
    case DType::f16: return kernels::Type::f16;
    case DType::bf16: return kernels::Type::bf16;
    default: return kernels::Type::byte;
  }
}

/// The layout of the kernels' scratch memory on the device. The host only takes the addresses of its members.
struct Kernels::Workspace {
  std::array<double, kernels::kPartials> partials;
  std::array<double, kernels::kSubtotals> subtotals;
  std::array<std::uint64_t, kMostDigests> digests;
};

Kernels::Kernels(Device device, Timeout timeout, Stream stream, int most_blocks, bool captured, bool copies_only)
    : device_(device),
      device_tables_(allocate_device(kTableBytes, device, timeout)),
      pinned_tables_(allocate_pinned(kTableBytes, device, timeout)),
      tables_(
          std::make_unique<kernels::TableCache>(device_tables_.get(), pinned_tables_.get(), kCachedEntries, !captured)),
      workspace_(copies_only ? nullptr : allocate_device(sizeof(Workspace), device, timeout)) {
  check(kernels::load_kernels(), "loading the kernels");
  int processors = 0;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device.index()), "cudaDeviceGetAttribute");
  if (most_blocks == 0) most_blocks = kernels::kBlocksPerProcessor * processors;
  queue_ = {native(stream), static_cast<std::size_t>(most_blocks), tables_.get()};
}

void Kernels::copy(std::span<const Segment> segments, DType from, DType to, kernels::Transform transform) const {
  if (!segments.empty()) launch_copy(segments, from, to, transform, queue_);
}

void Kernels::copy_on(Stream stream, std::span<const Segment> segments, DType dtype) const {
  const DeviceScope scope(device_);
  launch_copy(segments, dtype, dtype, {}, {native(stream), queue_.most_blocks});
}

void Kernels::recode(std::span<const kernels::CodedSpan> spans, DType dtype, const kernels::Recoding& recoding) const {
  check(kernels::recode(spans, recoding, kernel_type(dtype), queue_), "the kernel of the 8-bit wire");
}

void Kernels::sum_rows(const kernels::RowSum& sum, DType dtype) {
  check(kernels::sum_rows(sum, kernel_type(dtype), queue_), "the kernel that sums rows");
}

Kernels::Workspace& Kernels::workspace() const { return *static_cast<Workspace*>(workspace_.get()); }

Buffer Kernels::sum_squares(std::span<const Buffer> buffers) {
  double* partials = workspace().partials.data();
  double* subtotals = workspace().subtotals.data();
  check(cudaMemsetAsync(partials, 0, sizeof(Workspace::partials), queue().stream), "cudaMemsetAsync");
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    segments_.clear();
    for (const Buffer& buffer : buffers) {
      if (buffer.dtype == dtype) segments_.push_back({buffer.data, nullptr, buffer.count});
    }
    check(kernels::add_squares(segments_, kernel_type(dtype), partials, queue().stream), "the norm kernel");
  }
  check(kernels::subtotal(partials, subtotals, queue().stream), "the norm kernel");
  return {subtotals, kernels::kSubtotals, DType::f64, device_};
}

void Kernels::digest(std::span<const Buffer> buffers, std::uint64_t* digests) {
  std::uint64_t* sums = workspace().digests.data();
  check(cudaMemsetAsync(sums, 0, sizeof(Workspace::digests), queue().stream), "cudaMemsetAsync");
  for (const std::size_t width : {1U, 2U, 4U, 8U}) {
    segments_.clear();
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (size_of(buffers[i].dtype) == width) segments_.push_back({buffers[i].data, sums + i, buffers[i].count});
    }
    // Bypass the table cache, whose space is reserved for tables that every step reuses.
    check(kernels::add_digests(segments_, width, {queue().stream, queue().most_blocks}), "the digest kernel");
  }
  const Segment result{sums, digests, buffers.size()};
  copy({&result, 1}, DType::i64);
}

}  // namespace gradsync::detail::cuda
