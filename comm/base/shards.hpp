#pragma once

#include <span>
#include <utility>
#include <vector>

#include "comm/base/buffer.hpp"

namespace gradsync::detail {

/// How a list of buffers is divided among the ranks.
struct Partition {
  enum class Rule : std::uint8_t {
    /// Each buffer has an equal block for every rank.
    blocks,
    /// Each buffer is cut into shards by the rule of `Slice`.
    shards,
    /// Each buffer belongs whole to one rank.
    whole,
  };

  Rule rule = Rule::blocks;
  /// With `Rule::whole`, the owner of each buffer.
  std::vector<int> owners{};

  static Partition blocks() { return {Rule::blocks}; }
  static Partition shards() { return {Rule::shards}; }
  static Partition whole(std::vector<int> owners = {}) { return {Rule::whole, std::move(owners)}; }

  /// Returns the part of `buffer`, which has position `index` in the list, that `owner` has.
  [[nodiscard]] Buffer part(std::size_t index, const Buffer& buffer, std::size_t ranks, std::size_t owner) const {
    if (rule == Rule::shards) return Slice::of(buffer, ranks, owner);
    if (rule == Rule::blocks) return part_of(buffer, owner * (buffer.count / ranks), buffer.count / ranks);
    return part_of(buffer, 0, std::cmp_equal(owners[index], owner) ? buffer.count : 0);
  }

  // These two build the partition of a selection of the buffers of `all`.

  void start_selection(const Partition& all) {
    rule = all.rule;
    owners.clear();
  }
  void select(const Partition& all, std::size_t index) {
    if (rule == Rule::whole) owners.push_back(all.owners[index]);
  }
};

inline bool has_equal_shards(const Buffer& buffer, std::size_t owners) {
  return buffer.count == owners * Slice::stride(buffer.count, owners);
}

/// Buffers of one type, seen as one array for each owner: its part of the first buffer, then of the second, and so on.
/// It keeps its memory from one `assign` to the next, so that a steady step allocates nothing.
class Shards {
 public:
  void assign(std::span<const Buffer> buffers, const Partition& partition, std::size_t owners) {
    slices_.clear();
    for (std::size_t owner = 0; owner < owners; ++owner) {
      for (std::size_t i = 0; i < buffers.size(); ++i) slices_.push_back(partition.part(i, buffers[i], owners, owner));
    }
    arrays_.clear();
    longest_ = 0;
    for (std::size_t owner = 0; owner < owners; ++owner) {
      const auto own = std::span(slices_).subspan(owner * buffers.size(), buffers.size());
      arrays_.push_back({Concatenation(own), total_count(own)});
      longest_ = std::max(longest_, arrays_.back().count);
    }
  }

  /// Returns the length of the longest owner's array.
  [[nodiscard]] std::size_t longest() const { return longest_; }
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
  std::size_t longest_ = 0;
};

}  // namespace gradsync::detail
