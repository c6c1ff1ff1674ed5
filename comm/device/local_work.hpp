#pragma once

#include <span>

#include <gradsync/stream.hpp>

#include "comm/base/buffer.hpp"
#include "cuda_kernels/quantization.hpp"
#include "cuda_kernels/row_sum.hpp"

namespace gradsync::detail {

/// Copies, sums, norms and checksums that involve no other rank. The host implementation runs them at once. The GPU one
/// enqueues kernels on `stream()`, and also accepts pointers to pinned memory. One thread may use this at a time.
class LocalWork {
 public:
  static constexpr std::size_t kMostDigests = 1024;

  virtual ~LocalWork() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  virtual void copy(std::span<const Segment> segments, DType dtype) const = 0;
  /// Copies on the caller's `stream` instead. Any thread may call this at any time.
  virtual void copy_on(Stream stream, std::span<const Segment> segments, DType dtype) const = 0;
  /// Copies, and multiplies by `scale` and `*weight`, over `*total` unless that is null or 0. The pointers are on this
  /// device.
  virtual void weigh(std::span<const Segment> segments, DType dtype, double scale, const double* weight,
                     const double* total) const = 0;
  virtual void recode(std::span<const kernels::CodedSpan> spans, DType dtype,
                      const kernels::Recoding& recoding) const = 0;
  virtual void sum_rows(const kernels::RowSum& sum, DType dtype) = 0;
  /// Returns f64 partial sums whose total is the sum of squares. They are on this device, valid until the next call.
  virtual Buffer sum_squares(std::span<const Buffer> buffers) = 0;
  /// Writes a 64-bit digest of each of up to `kMostDigests` buffers. See `kernels::digest_term`.
  virtual void digest(std::span<const Buffer> buffers, std::uint64_t* digests) = 0;
};

}  // namespace gradsync::detail
