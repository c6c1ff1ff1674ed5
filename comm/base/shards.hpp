#pragma once

#include <span>
#include <vector>

#include "comm/group/operation.hpp"

namespace gradsync::detail {

/// Buffers of one type, seen as one array for each owner: its `Slice` of the first buffer, then of the second, and so
/// on. It keeps its memory from one `assign` to the next.
class Shards {
 public:
  void assign(std::span<const Buffer> buffers, std::size_t owners) {
    cut(buffers, owners, [&](const Buffer& buffer, std::size_t owner) { return Slice::of(buffer, owners, owner); });
  }
  /// With equal blocks in place of the slices, as a reduce-scatter has.
  void assign_blocks(std::span<const Buffer> buffers, std::size_t owners) {
    cut(buffers, owners, [&](const Buffer& buffer, std::size_t owner) {
      return part_of(buffer, owner * (buffer.count / owners), buffer.count / owners);
    });
  }

  /// The length of the longest array, which is the first.
  [[nodiscard]] std::size_t longest() const { return arrays_[0].count; }
  /// How many of the elements [begin, begin + most) the owner has.
  [[nodiscard]] std::size_t count(std::size_t owner, std::size_t begin, std::size_t most) const {
    return std::min(most, arrays_[owner].count - std::min(begin, arrays_[owner].count));
  }
  Concatenation& of(std::size_t owner) { return arrays_[owner].pieces; }

  /// As `Concatenation::for_each`, up to the end of the owner's array.
  template <class Visit>
  void for_each(std::size_t owner, std::size_t begin, std::size_t most, Visit visit) {
    of(owner).for_each(begin, count(owner, begin, most), visit);
  }

 private:
  struct Array {
    Concatenation pieces;
    std::size_t count;
  };

  template <class PartOf>
  void cut(std::span<const Buffer> buffers, std::size_t owners, PartOf part) {
    slices_.clear();
    for (std::size_t owner = 0; owner < owners; ++owner) {
      for (const Buffer& buffer : buffers) slices_.push_back(part(buffer, owner));
    }
    arrays_.clear();
    for (std::size_t owner = 0; owner < owners; ++owner) {
      const auto own = std::span(slices_).subspan(owner * buffers.size(), buffers.size());
      arrays_.push_back({Concatenation(own), total_count(own)});
    }
  }

  std::vector<Buffer> slices_;
  std::vector<Array> arrays_;
};

}  // namespace gradsync::detail
