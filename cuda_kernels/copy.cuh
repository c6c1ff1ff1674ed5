// The body of the copy kernel. Segments are cut into tiles of equal size and blocks take tiles, so the work is shared
// out by bytes however unequal the segments are.
#pragma once

#include <cmath>
#include <limits>

#include "cuda_kernels/lanes.cuh"
#include "cuda_kernels/segment.hpp"

namespace gradsync::kernels {

template <class From, class To, std::size_t Capacity>
struct CopyKernel {
  static constexpr std::size_t kLanes = kVectorBytes / std::min(sizeof(From), sizeof(To));
  static constexpr std::size_t kRunsPerThread = 4;
  static constexpr std::size_t kRunsPerTile = kRunsPerThread * kBlockThreads;

  struct Entry {
    Segment segment;
    std::size_t first_tile = 0;
  };

  struct Factors {
    Wide<From> scale = 1;
    Wide<From> limit = 0;
  };

  Factors given;
  const double* weight = nullptr;
  const double* total = nullptr;
  bool verbatim = false;
  std::size_t tiles = 0;
  std::size_t size = 0;
  std::array<Entry, Capacity> entries;

  void add(const Segment& segment) {
    entries[size++] = {segment, tiles};
    const Runs<kLanes> runs(static_cast<To*>(segment.to), segment.count);
    tiles += std::max<std::size_t>(1, (runs.whole + kRunsPerTile - 1) / kRunsPerTile);
  }

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    const Factors factors = weighted();
    for (std::size_t tile = thread.block; tile < tiles; tile += thread.blocks) {
      const Entry& entry = entry_of(tile);
      copy_tile(entry.segment, tile - entry.first_tile, thread.index, factors);
    }
  }

 private:
  [[nodiscard]] GRADSYNC_ANYWHERE Factors weighted() const {
    if (weight == nullptr) return given;
    const double share = total != nullptr && *total != 0 ? *weight / *total : *weight;
    // With a share of 0 an infinite limit becomes NaN, which limits nothing either.
    return {static_cast<Wide<From>>(given.scale * share), static_cast<Wide<From>>(given.limit * share)};
  }

  [[nodiscard]] GRADSYNC_ANYWHERE const Entry& entry_of(std::size_t tile) const {
    std::size_t low = 0;
    for (std::size_t high = size; high - low > 1;) {
      const std::size_t middle = (low + high) / 2;
      (entries[middle].first_tile <= tile ? low : high) = middle;
    }
    return entries[low];
  }

  GRADSYNC_ANYWHERE void copy_tile(const Segment& segment, std::size_t tile, std::size_t thread,
                                   Factors factors) const {
    const auto* from = static_cast<const From*>(segment.from);
    auto* to = static_cast<To*>(segment.to);
    const Runs<kLanes> runs(to, segment.count);
    const std::size_t first_run = (tile * kRunsPerTile) + thread;

    // All loads are issued before the first store, to keep several in flight.
    std::array<std::array<From, kLanes>, kRunsPerThread> loaded{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kRunsPerThread; ++i) {
      const std::size_t run = first_run + (i * kBlockThreads);
      if (from != nullptr && run < runs.whole) loaded[i] = load_lanes<kLanes>(from + runs.start_of(run));
    }
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kRunsPerThread; ++i) {
      const std::size_t run = first_run + (i * kBlockThreads);
      if (run < runs.whole) store_lanes(transformed(loaded[i], factors), to + runs.start_of(run));
    }
    if (tile == 0 && thread < runs.edges) {
      const std::size_t at = runs.edge(thread);
      store_lanes(transformed(from != nullptr ? load_lanes<1>(from + at) : std::array<From, 1>{}, factors), to + at);
    }
  }

  template <std::size_t Lanes>
  [[nodiscard]] GRADSYNC_ANYWHERE std::array<To, Lanes> transformed(const std::array<From, Lanes>& lanes,
                                                                    Factors factors) const {
    if constexpr (std::is_same_v<From, std::byte>) {
      return lanes;
    } else {
      if constexpr (std::is_same_v<From, To>) {
        if (verbatim) return lanes;
      }
      std::array<To, Lanes> result{};
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < Lanes; ++i) {
        const Wide<From> value = widen(lanes[i]) * factors.scale;
        const Wide<From> magnitude = std::fabs(value);
        const bool too_large = magnitude > factors.limit && magnitude <= std::numeric_limits<Wide<From>>::max();
        result[i] = narrow<To>(too_large ? std::copysign(factors.limit, value) : value);
      }
      return result;
    }
  }
};

}  // namespace gradsync::kernels
