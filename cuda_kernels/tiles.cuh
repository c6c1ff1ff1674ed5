#pragma once

#include "cuda_kernels/lanes.cuh"
#include "cuda_kernels/table.hpp"

namespace gradsync::kernels {

inline constexpr std::size_t kRunsPerThread = 4;
inline constexpr std::size_t kRunsPerTile = kRunsPerThread * kBlockThreads;

/// Calls `use(run, load(run))` for a thread's runs of a tile that are below `whole`. Several loads are issued before
/// the first use, to hide latency. Narrow integers get fewer, since each takes a whole register and they would spill.
template <class Load, class Use>
GRADSYNC_ANYWHERE void for_each_run(std::size_t tile, std::size_t thread, std::size_t whole, Load load, Use use) {
  using Lanes = decltype(load(0));
  using Element = typename Lanes::value_type;
  constexpr bool kSpills = sizeof(Element) == 1 || std::is_same_v<Element, std::uint16_t>;
  constexpr std::size_t kInFlight = kSpills ? sizeof(Element) : kRunsPerThread;
  GRADSYNC_NO_UNROLL
  for (std::size_t batch = 0; batch < kRunsPerThread; batch += kInFlight) {
    const std::size_t first_run = (tile * kRunsPerTile) + (batch * kBlockThreads) + thread;
    std::array<Lanes, kInFlight> loaded{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kInFlight; ++i) {
      if (const std::size_t run = first_run + (i * kBlockThreads); run < whole) loaded[i] = load(run);
    }
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kInFlight; ++i) {
      if (const std::size_t run = first_run + (i * kBlockThreads); run < whole) use(run, loaded[i]);
    }
  }
}

/// A segment too short for a whole run still needs one tile, for its unaligned head and tail.
constexpr std::size_t tiles_for(std::size_t runs) {
  return std::max<std::size_t>(1, (runs + kRunsPerTile - 1) / kRunsPerTile);
}

template <class Part>
struct TilesOf {
  using Entry = EntryOf<Part>;

  std::size_t count = 0;
  std::size_t entry_count = 0;
  /// The table in device memory. If this is null, the table is in `carried`, which is part of the kernel's arguments.
  const Entry* resident = nullptr;
  std::array<Entry, kInlineEntriesOf<Part>> carried;

  /// Calls `visit(segment, tile)` for each tile of the thread's block, where `tile` counts within the segment.
  template <class Visit>
  GRADSYNC_ANYWHERE void for_each(Thread thread, Visit visit) const {
    for (std::size_t tile = thread.block; tile < count; tile += thread.blocks) {
      const Entry entry = resident != nullptr ? find(resident, tile) : find(carried.data(), tile);
      visit(entry.segment, tile - entry.first_tile);
    }
  }

 private:
  [[nodiscard]] GRADSYNC_ANYWHERE Entry find(const Entry* entries, std::size_t tile) const {
    std::size_t low = 0;
    for (std::size_t high = entry_count; high - low > 1;) {
      const std::size_t middle = (low + high) / 2;
      (entries[middle].first_tile <= tile ? low : high) = middle;
    }
    return entries[low];
  }
};
using Tiles = TilesOf<Segment>;

}  // namespace gradsync::kernels
