#pragma once

#include <span>

#include <gradsync/stream.hpp>

#include "comm/base/buffer.hpp"

namespace gradsync::detail {

/// Copies, norms and checksums that involve no other rank. The host implementation runs them at once. The GPU one
/// enqueues kernels on `stream()`, and also accepts pointers to pinned memory. One thread may use this at a time.
class LocalWork {
 public:
  static constexpr std::size_t kMostDigests = 1024;

  virtual ~LocalWork() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  virtual void copy(std::span<const Segment> segments, DType dtype) const = 0;
  /// Zeroes the segments' destinations on the caller's `stream`. Any thread may call this at any time.
  virtual void zero(std::span<const Segment> segments, DType dtype, Stream stream) const = 0;
  /// Returns f64 partial sums whose total is the sum of squares. They are on this device, valid until the next call.
  virtual Buffer sum_squares(std::span<const Buffer> buffers) = 0;
  /// Writes a 64-bit digest of each of up to `kMostDigests` buffers. See `kernels::digest_term`.
  virtual void digest(std::span<const Buffer> buffers, std::uint64_t* digests) = 0;
};

}  // namespace gradsync::detail
