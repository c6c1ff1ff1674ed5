#pragma once

#include <span>

#include <gradsync/stream.hpp>

#include "comm/base/buffer.hpp"

namespace gradsync::detail {

/// Work that involves no other rank, on the host or on a GPU. The host does it at once. A GPU puts kernels on
/// `stream()`, in order, and their pointers may also refer to pinned host memory. One thread may use this at a time.
class LocalWork {
 public:
  static constexpr std::size_t kMostDigests = 1024;

  virtual ~LocalWork() = default;

  [[nodiscard]] virtual Stream stream() const = 0;
  virtual void copy(std::span<const Segment> segments, DType dtype) const = 0;
  /// Zeroes the segments' destinations on the caller's `stream`. Any thread may call this at any time.
  virtual void zero(std::span<const Segment> segments, DType dtype, Stream stream) const = 0;
  /// Returns a few f64 that add up to the sum of the squares. They lie on this device until the next call.
  virtual Buffer sum_squares(std::span<const Buffer> buffers) = 0;
  /// Writes a 64-bit digest of each of up to `kMostDigests` buffers. See `kernels::digest_term`.
  virtual void digest(std::span<const Buffer> buffers, std::uint64_t* digests) = 0;
};

}  // namespace gradsync::detail
