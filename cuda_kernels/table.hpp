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

/// `Part` is `Segment`, or another struct with a `count`.
template <class Part>
struct EntryOf {
  Part segment;
  std::size_t first_tile = 0;
};
using Entry = EntryOf<Segment>;

/// A table of up to this many entries is passed in the kernel's arguments, which then stay under CUDA's 4 KiB limit.
template <class Part>
inline constexpr std::size_t kInlineEntriesOf = 3840 / sizeof(EntryOf<Part>);
inline constexpr std::size_t kInlineEntries = kInlineEntriesOf<Segment>;

/// Keeps tables that are too long for a kernel's arguments in device memory. Steps repeat their tables, so each is
/// uploaded once. None is evicted, because a queued kernel or a graph may still read it. Use a cache on one stream.
class TableCache {
 public:
  /// Both arrays have room for `capacity` entries of segments, and outlive the cache. A stream that is being captured
  /// does not run its uploads yet, so its cache must not `reuse` them.
  TableCache(void* on_device, void* pinned, std::size_t capacity, bool reuse)
      : on_device_(static_cast<std::byte*>(on_device)),
        pinned_(static_cast<std::byte*>(pinned)),
        capacity_bytes_(capacity * sizeof(Entry)),
        reuse_(reuse) {}

  // The caller builds a table, the *draft*, with these two, and then calls `place_draft`.

  void start_draft() { draft_.clear(); }
  template <class Part>
  void add_to_draft(const EntryOf<Part>& entry) {
    const auto bytes = std::as_bytes(std::span(&entry, 1));
    draft_.insert(draft_.end(), bytes.begin(), bytes.end());
  }

  /// Sets `resident` to the draft's copy on the device, or to null if there is no room for it.
  cudaError_t place_draft(cudaStream_t stream, const void*& resident) {
    const std::size_t size_bytes = draft_.size();
    for (const std::span<const std::byte> known : known_) {
      resident = on_device_ + (known.data() - pinned_);
      if (known.size() == size_bytes && std::memcmp(known.data(), draft_.data(), size_bytes) == 0) return cudaSuccess;
    }
    resident = nullptr;
    if (size_bytes > capacity_bytes_ - used_bytes_) return cudaSuccess;
    const std::size_t at = used_bytes_;
    used_bytes_ += size_bytes;
    std::memcpy(pinned_ + at, draft_.data(), size_bytes);
    if (reuse_) known_.emplace_back(pinned_ + at, size_bytes);
    resident = on_device_ + at;
    return cudaMemcpyAsync(on_device_ + at, pinned_ + at, size_bytes, cudaMemcpyHostToDevice, stream);
  }

  /// Call this only when no queued kernel or graph can still read a table.
  void clear() {
    used_bytes_ = 0;
    known_.clear();
  }

 private:
  std::byte* on_device_;
  std::byte* pinned_;
  std::size_t capacity_bytes_;
  bool reuse_;
  std::size_t used_bytes_ = 0;
  std::vector<std::span<const std::byte>> known_;
  std::vector<std::byte> draft_;
};

}  // namespace gradsync::kernels
