#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include <gradsync/buffer.hpp>

#include "cuda_kernels/segment.hpp"

namespace gradsync::detail {

using kernels::Segment;

constexpr bool is_floating(DType dtype) { return dtype <= DType::bf16; }
/// Returns f32 for the 16-bit floating-point types, and otherwise the type itself.
constexpr DType wide_type(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16 ? DType::f32 : dtype; }
constexpr std::size_t ceil_div(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit; }
constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return ceil_div(value, unit) * unit; }

inline std::byte* bytes_of(const Buffer& buffer) { return static_cast<std::byte*>(buffer.data); }
inline std::size_t size_bytes(const Buffer& buffer) { return buffer.count * size_of(buffer.dtype); }
/// Returns the elements [begin, begin + count). A null buffer stands for zeros, so its parts are null too.
inline Buffer part_of(const Buffer& buffer, std::size_t begin, std::size_t count) {
  void* data = buffer.data == nullptr ? nullptr : bytes_of(buffer) + (begin * size_of(buffer.dtype));
  return {data, count, buffer.dtype, buffer.device};
}
inline Buffer as_bytes(const Buffer& buffer) { return {buffer.data, size_bytes(buffer), DType::u8, buffer.device}; }
std::size_t total_count(std::span<const Buffer> buffers);
/// Returns "the host" or, for example, "CUDA device 1".
std::string describe(Device device);

/// Throws `UsageError`, starting with `what`, if the pointer is null or misaligned or the count is impossibly large.
void check_buffer(std::string_view what, const Buffer& buffer);

/// Buffers of one type, seen as a single array.
class Concatenation {
 public:
  explicit Concatenation(std::span<const Buffer> buffers) : buffers_(buffers) {}

  /// Calls `visit(piece, offset)` for each piece of the elements [begin, begin + count), where `offset` counts from
  /// `begin`. The search starts at the last piece visited, so going through nearby elements is cheap.
  template <class Visit>
  void for_each(std::size_t begin, std::size_t count, Visit visit) {
    for (std::size_t offset = 0; offset < count;) {
      const std::size_t at = begin + offset;
      while (at < start_) start_ -= buffers_[--index_].count;
      while (at >= start_ + buffers_[index_].count) start_ += buffers_[index_++].count;
      const Buffer& whole = buffers_[index_];
      const Buffer piece = part_of(whole, at - start_, std::min(count - offset, whole.count - (at - start_)));
      visit(piece, offset);
      offset += piece.count;
    }
  }

  /// During `for_each`, these give the index of the buffer being visited and its offset in the whole array.
  [[nodiscard]] std::size_t current() const { return index_; }
  [[nodiscard]] std::size_t current_start() const { return start_; }

 private:
  std::span<const Buffer> buffers_;
  std::size_t index_ = 0;
  std::size_t start_ = 0;
};

/// The part of `count` elements that one of `owners` ranks owns. Slices begin at multiples of 64 elements, so no two
/// owners of an aligned array share a cache line. This is also the rule for shards, on which checkpoints depend.
struct Slice {
  std::size_t begin = 0;
  std::size_t count = 0;

  static std::size_t stride(std::size_t count, std::size_t owners) { return round_up(ceil_div(count, owners), 64); }
  static Slice of(std::size_t count, std::size_t owners, std::size_t owner) {
    const std::size_t begin = std::min(count, owner * stride(count, owners));
    return {begin, std::min(stride(count, owners), count - begin)};
  }
  static Buffer of(const Buffer& buffer, std::size_t owners, std::size_t owner) {
    const Slice slice = of(buffer.count, owners, owner);
    return part_of(buffer, slice.begin, slice.count);
  }
};

}  // namespace gradsync::detail
