#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/device/cuda/runtime.hpp"
#include "comm/device/local_work.hpp"
#include "cuda_kernels/kernels.hpp"

namespace gradsync::detail::cuda {

/// Converts a floating-point `DType` to the kernels' own enum. Any other type becomes `byte`.
kernels::Type kernel_type(DType dtype);

/// Launches kernels on one stream, and owns the segment tables that they read.
class Kernels final : public LocalWork {
 public:
  /// `device` must be current. A `most_blocks` of 0 picks a grid limit that suits the device. Set `captured` if the
  /// launches are captured into CUDA graphs. The destructor waits up to `timeout` for each allocation to be freed.
  /// `copies_only` saves the 1 MiB of device memory that `sum_squares` and `digest` need.
  Kernels(Device device, Timeout timeout, Stream stream, int most_blocks = 0, bool captured = false,
          bool copies_only = false);

  [[nodiscard]] const kernels::Queue& queue() const { return queue_; }
  [[nodiscard]] Stream stream() const override { return Stream(queue_.stream); }

  /// Copies with a cast or a scale, which only floating-point types allow. It ignores the types in `transform`.
  void copy(std::span<const Segment> segments, DType from, DType to, kernels::Transform transform = {}) const;
  void copy(std::span<const Segment> segments, DType dtype) const override { copy(segments, dtype, dtype); }
  void copy_on(Stream stream, std::span<const Segment> segments, DType dtype) const override;
  void weigh(std::span<const Segment> segments, DType dtype, double scale, const double* weight,
             const double* total) const override {
    copy(segments, dtype, dtype, {.scale = scale, .weight = weight, .total = total});
  }
  void recode(std::span<const kernels::CodedSpan> spans, DType dtype, const kernels::Recoding& recoding) const override;
  void sum_rows(const kernels::RowSum& sum, DType dtype) override;
  Buffer sum_squares(std::span<const Buffer> buffers) override;
  void digest(std::span<const Buffer> buffers, std::uint64_t* digests) override;
  /// Empties the cache of segment tables. The stream must be idle, and no graph may hold any of its launches.
  void forget_tables() { tables_->clear(); }

 private:
  struct Workspace;
  [[nodiscard]] Workspace& workspace() const;

  Device device_;
  std::shared_ptr<void> device_tables_;
  std::shared_ptr<void> pinned_tables_;
  std::unique_ptr<kernels::TableCache> tables_;
  kernels::Queue queue_;
  std::shared_ptr<void> workspace_;
  std::vector<Segment> segments_;
};

}  // namespace gradsync::detail::cuda
