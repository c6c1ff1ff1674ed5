#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/host/shm/shm_group.hpp"

namespace gradsync::detail::host {

/// Skips the zeros of unused gradients in an allreduce. Writing zeros only to read them again would cost half as much
/// as the reduction. So where ranks read each other's memory, each publishes a list of *zero ranges* instead.
class ZeroLoads {
 public:
  /// `shm` may be null, and all zeros are then written.
  ZeroLoads(ShmGroup* shm, std::size_t staging_bytes);

  /// Runs the loads into `buffers`, except that large loads of zeros are only recorded as zero ranges.
  void load(std::span<const Segment> loads, std::span<const Buffer> buffers, DType dtype);
  [[nodiscard]] std::size_t count() const { return own_.size(); }

  // After `ShmGroup::exchange_headers`, call one of these two.

  /// Writes the zeros that `load` skipped, for the algorithms that cannot use the ranges.
  void fill(std::span<const Buffer> buffers);
  /// Collective over the host. Shares the ranks' zero ranges through their staging areas.
  void exchange(const Wait& wait);

  /// Call this after `exchange`, with ascending `begin`. Returns how many elements from there on, up to `most`, cross
  /// no boundary of any rank's zero ranges.
  std::size_t advance(std::size_t begin, std::size_t most);
  /// Returns where to read those elements of `local_rank`: from `data`, or from a buffer of zeros.
  [[nodiscard]] const void* source(std::size_t local_rank, const void* data) const {
    const std::span<const Slice> ranges = remaining_[local_rank];
    return !ranges.empty() && ranges.front().begin <= position_ ? zeros_.get() : data;
  }

 private:
  ShmGroup* shm_;
  std::size_t capacity_;
  /// This is never written, so the kernel maps all of it to one zero page, which stays in cache.
  std::shared_ptr<void> zeros_;
  /// This rank's zero ranges in ascending order, counted in elements of the concatenated buffers.
  std::vector<Slice> own_;
  /// For each local rank, the zero ranges that do not end before `position_`.
  std::vector<std::span<const Slice>> remaining_;
  std::size_t position_ = 0;
};

}  // namespace gradsync::detail::host
