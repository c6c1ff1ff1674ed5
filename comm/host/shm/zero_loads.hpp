#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/host/shm/shm_group.hpp"

namespace gradsync::detail::host {

/// The loads of an allreduce that stand for unused gradients. Writing their zeros only to read them again would cost
/// half as much as the reduction. So where ranks read each other's memory, they tell each other of these *holes*.
class ZeroLoads {
 public:
  /// `shm` may be null.
  ZeroLoads(ShmGroup* shm, std::size_t stage_bytes);

  /// Does the loads into `buffers`, except for those that are worth keeping as holes.
  void load(std::span<const Segment> loads, std::span<const Buffer> buffers, DType dtype);
  [[nodiscard]] std::size_t count() const { return own_.size(); }

  // After the team has met, one of these two follows.

  /// Writes the zeros after all.
  void fill(std::span<const Buffer> buffers);
  /// Collective over the team.
  void exchange(const Wait& wait);

  /// After `exchange`, and for ascending `begin`: how many of `most` elements from there on are alike on each member,
  /// all in a hole or all outside.
  std::size_t advance(std::size_t begin, std::size_t most);
  /// Where to read those elements of `local_rank`: `data`, or zeros.
  [[nodiscard]] const void* source(std::size_t local_rank, const void* data) const {
    const std::span<const Slice> ranges = remaining_[local_rank];
    return !ranges.empty() && ranges.front().begin <= position_ ? zeros_.get() : data;
  }

 private:
  ShmGroup* shm_;
  std::size_t capacity_;
  /// Never written, so all its pages are one page in the cache.
  std::shared_ptr<void> zeros_;
  /// In elements of the buffers' concatenation, ascending.
  std::vector<Slice> own_;
  /// For each member, the holes that do not end before `position_`.
  std::vector<std::span<const Slice>> remaining_;
  std::size_t position_ = 0;
};

}  // namespace gradsync::detail::host
