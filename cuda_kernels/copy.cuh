// The body of the copy kernel.
#pragma once

#include <cmath>
#include <limits>

#include "cuda_kernels/tiles.cuh"

namespace gradsync::kernels {

template <class From, class To>
struct CopyKernel {
  static constexpr std::size_t kLanes = kVectorBytes / std::min(sizeof(From), sizeof(To));

  struct Factors {
    Wide<From> scale = 1;
    Wide<From> limit = 0;
  };

  Factors given;
  const double* weight = nullptr;
  const double* total = nullptr;
  bool verbatim = false;
  Tiles tiles;

  static std::size_t tiles_of(const Segment& segment) {
    return tiles_for(Runs<kLanes>(static_cast<To*>(segment.to), segment.count).whole);
  }

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    const Factors factors = weighted();
    tiles.for_each(thread,
                   [&](const Segment& segment, std::size_t tile) { copy_tile(segment, tile, thread.index, factors); });
  }

 private:
  [[nodiscard]] GRADSYNC_ANYWHERE Factors weighted() const {
    if (weight == nullptr) return given;
    const double share = total != nullptr && *total != 0 ? *weight / *total : *weight;
    // With a share of 0 an infinite limit becomes NaN, which limits nothing either.
    return {static_cast<Wide<From>>(given.scale * share), static_cast<Wide<From>>(given.limit * share)};
  }

  GRADSYNC_ANYWHERE void copy_tile(const Segment& segment, std::size_t tile, std::size_t thread,
                                   Factors factors) const {
    const auto* from = static_cast<const From*>(segment.from);
    auto* to = static_cast<To*>(segment.to);
    const Runs<kLanes> runs(to, segment.count);
    using Lanes = std::array<From, kLanes>;
    for_each_run(
        tile, thread, runs.whole,
        [&](std::size_t run) { return from != nullptr ? load_lanes<kLanes>(from + runs.start_of(run)) : Lanes{}; },
        [&](std::size_t run, const Lanes& lanes) {
          store_lanes(transformed(lanes, factors), to + runs.start_of(run));
        });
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
