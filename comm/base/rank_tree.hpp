#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace gradsync::detail {

/// The tree along which control messages are gathered. It is laid out as a heap, counted from its root, and is wide
/// enough that in a group of up to 17 ranks every rank is a child of the root.
class RankTree {
 public:
  static constexpr int kFanOut = 16;

  explicit RankTree(int size, int root = 0) : size_(size), root_(root) {}

  /// Returns the rank `hops` levels above `rank`, or the root if that is nearer.
  [[nodiscard]] int ancestor(int rank, int hops = 1) const {
    int index = index_of(rank);
    for (; hops > 0 && index > 0; --hops) index = (index - 1) / kFanOut;
    return rank_at(index);
  }

  [[nodiscard]] std::vector<int> children(int rank) const { return below(rank, 1); }
  [[nodiscard]] std::vector<int> descendants(int rank) const { return below(rank, size_); }

 private:
  [[nodiscard]] int index_of(int rank) const { return (rank - root_ + size_) % size_; }
  [[nodiscard]] int rank_at(std::int64_t index) const { return static_cast<int>((index + root_) % size_); }

  [[nodiscard]] std::vector<int> below(int rank, int levels) const {
    std::vector<int> ranks;
    for (std::int64_t first = index_of(rank), last = first; levels > 0 && first < size_; --levels) {
      first = (first * kFanOut) + 1;
      last = std::min<std::int64_t>((last + 1) * kFanOut, size_ - 1);
      for (std::int64_t index = first; index <= last; ++index) ranks.push_back(rank_at(index));
    }
    return ranks;
  }

  int size_;
  int root_;
};

/// Returns the ranks to which `rank` passes a message that is meant for all. In a small group these are all the others.
/// Otherwise they lie a power of two away in either direction, so that the message gets around ranks that are dead.
inline std::vector<int> neighbours_of(int rank, int size) {
  const bool small = size <= RankTree::kFanOut + 1;
  std::vector<int> ranks;
  for (int distance = 1; distance < size; distance += small ? 1 : distance) {
    ranks.insert(ranks.end(), {(rank + distance) % size, (rank - distance + size) % size});
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

}  // namespace gradsync::detail
