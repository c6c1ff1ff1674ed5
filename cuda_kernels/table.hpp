// A kernel receives its segments as a table. Each segment is cut into tiles of equal size, and the blocks share out the
// tiles, so the work is balanced however unequal the segments are.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstring>
#include <span>
#include <vector>

#include "cuda_kernels/segment.hpp"

namespace gradsync::kernels {

struct Entry {
  Segment segment;
  std::size_t first_tile = 0;
};

/// A table of up to this many entries is passed in the kernel's arguments, which then stay under CUDA's 4 KiB limit.
inline constexpr std::size_t kInlineEntries = 120;

/// Keeps tables that are too long for a kernel's arguments in device memory. Steps repeat their tables, so each is
/// uploaded once. None is evicted, because a queued kernel or a graph may still read it. Use a cache on one stream.
class TableCache {
 public:
  /// Both arrays have `capacity` entries and outlive the cache. A stream that is being captured does not run its
  /// uploads yet, so its cache must not `reuse` them.
  TableCache(Entry* on_device, Entry* pinned, std::size_t capacity, bool reuse)
      : on_device_(on_device), pinned_(pinned), capacity_(capacity), reuse_(reuse) {}

  /// Returns the host vector in which the caller builds a table before calling `place_draft`.
  std::vector<Entry>& draft() { return draft_; }

  /// Sets `resident` to the draft's copy on the device, or to null if there is no room for it.
  cudaError_t place_draft(cudaStream_t stream, const Entry*& resident) {
    const std::size_t size_bytes = draft_.size() * sizeof(Entry);
    for (const std::span<const Entry> known : known_) {
      resident = on_device_ + (known.data() - pinned_);
      if (known.size() == draft_.size() && std::memcmp(known.data(), draft_.data(), size_bytes) == 0)
        return cudaSuccess;
    }
    resident = nullptr;
    if (draft_.size() > capacity_ - used_) return cudaSuccess;
    const std::size_t at = used_;
    used_ += draft_.size();
    std::memcpy(pinned_ + at, draft_.data(), size_bytes);
    if (reuse_) known_.emplace_back(pinned_ + at, draft_.size());
    resident = on_device_ + at;
    return cudaMemcpyAsync(on_device_ + at, pinned_ + at, size_bytes, cudaMemcpyHostToDevice, stream);
  }

  /// Call this only when no queued kernel or graph can still read a table.
  void clear() {
    used_ = 0;
    known_.clear();
  }

 private:
  Entry* on_device_;
  Entry* pinned_;
  std::size_t capacity_;
  bool reuse_;
  std::size_t used_ = 0;
  std::vector<std::span<const Entry>> known_;
  std::vector<Entry> draft_;
};

}  // namespace gradsync::kernels
