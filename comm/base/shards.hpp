#pragma once

#include <span>
#include <vector>

#include "comm/base/buffer.hpp"

namespace gradsync::detail {

/// How a buffer is divided among the ranks: into equal blocks, or into shards by the rule of `Slice`.
enum class Partition : std::uint8_t { blocks, shards };

inline Buffer part_owned(const Buffer& buffer, Partition partition, std::size_t owners, std::size_t owner) {
  if (partition == Partition::shards) return Slice::of(buffer, owners, owner);
  return part_of(buffer, owner * (buffer.count / owners), buffer.count / owners);
}

inline bool has_equal_shards(const Buffer& buffer, std::size_t owners) {
  return buffer.count == owners * Slice::stride(buffer.count, owners);
}

/// Buffers of one type, seen as one array for each owner: its part of the first buffer, then of the second, and so on.
/// It keeps its memory from one `assign` to the next, so that a steady step allocates nothing.
class Shards {
 public:
  void assign(std::span<const Buffer> buffers, Partition partition, std::size_t owners) {
    slices_.clear();
    for (std::size_t owner = 0; owner < owners; ++owner) {
      for (const Buffer& buffer : buffers) slices_.push_back(part_owned(buffer, partition, owners, owner));
    }
    arrays_.clear();
    for (std::size_t owner = 0; owner < owners; ++owner) {
      const auto own = std::span(slices_).subspan(owner * buffers.size(), buffers.size());
      arrays_.push_back({Concatenation(own), total_count(own)});
    }
  }

  /// Returns the length of the longest owner's array, which is always that of owner 0.
  [[nodiscard]] std::size_t longest() const { return arrays_[0].count; }
  /// Returns how many of the elements [begin, begin + most) exist in the owner's array.
  [[nodiscard]] std::size_t count(std::size_t owner, std::size_t begin, std::size_t most) const {
    return std::min(most, arrays_[owner].count - std::min(begin, arrays_[owner].count));
  }
  Concatenation& of(std::size_t owner) { return arrays_[owner].pieces; }

  /// Like `Concatenation::for_each` on the owner's array, but stops early at the end of that array.
  template <class Visit>
  void for_each(std::size_t owner, std::size_t begin, std::size_t most, Visit visit) {
    of(owner).for_each(begin, count(owner, begin, most), visit);
  }

 private:
  struct Array {
    Concatenation pieces;
    std::size_t count;
  };

  std::vector<Buffer> slices_;
  std::vector<Array> arrays_;
};

}  // namespace gradsync::detail
