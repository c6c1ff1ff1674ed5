// The kernels, in the terms of comm/.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/device/cuda/runtime.hpp"
#include "comm/group/backend.hpp"
#include "cuda_kernels/kernels.hpp"

namespace gradsync::detail::cuda {

/// For floating-point types.
kernels::Type kernel_type(DType dtype);

/// Launches copy kernels on one stream, and owns the tables that they read. One thread may use it at a time.
class Copier {
 public:
  /// On the current device. `most_blocks` of 0 suits the device. With `captured`, launches go into CUDA graphs.
  Copier(const Context& context, Stream stream, int most_blocks, bool captured);

  [[nodiscard]] const kernels::Queue& queue() const { return queue_; }

  /// The types take the place of those in `transform`. Only floating-point types can be cast or scaled.
  void copy(std::span<const Segment> segments, DType from, DType to, kernels::Transform transform = {}) const;
  void copy(std::span<const Segment> segments, DType dtype) const { copy(segments, dtype, dtype); }
  /// On another stream. Any thread may call it.
  void zero(std::span<const Segment> segments, DType dtype, Stream stream) const;

  /// Makes room for new tables. The stream must be idle, and no graph may have any of its launches.
  void forget_tables() { tables_->clear(); }

 private:
  std::shared_ptr<void> device_tables_;
  std::shared_ptr<void> pinned_tables_;
  std::unique_ptr<kernels::TableCache> tables_;
  kernels::Queue queue_;
};

/// A `Copier` that also forms norms and digests, in device memory of its own.
class Kernels : public Copier {
 public:
  Kernels(const Context& context, Stream stream, int most_blocks = 0, bool captured = false);

  // What these two return is device memory, and is overwritten by the next call of either.

  /// `kernels::kSubtotals` f64 that add up to the sum of the squares.
  Buffer sum_squares(std::span<const Buffer> buffers);
  /// A 64-bit word for each buffer.
  Buffer digest(std::span<const Buffer> buffers);

 private:
  struct Workspace;
  [[nodiscard]] Workspace& workspace() const;

  Device device_;
  std::shared_ptr<void> workspace_;
  std::vector<Segment> segments_;
};

/// Zeroes device memory on a stream of its own, so that it waits for nothing else, and returns when that is done.
void zero_now(void* data, std::size_t size_bytes, const Context& context);
std::shared_ptr<void> allocate_zeroed(std::size_t size_bytes, const Context& context);

}  // namespace gradsync::detail::cuda
