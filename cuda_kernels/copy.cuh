#pragma once

#include "cuda_kernels/tiles.cuh"

namespace gradsync::kernels {

template <class From, class To>
struct CopyKernel {
  static constexpr std::size_t kLanes = kVectorBytes / std::min(sizeof(From), sizeof(To));

  Wide<From> given_scale = 1;
  const double* weight = nullptr;
  const double* total = nullptr;
  const float* only_if = nullptr;
  bool verbatim = false;
  Tiles tiles;

  static std::size_t tiles_of(const Segment& segment) {
    return tiles_for(Runs<kLanes>(static_cast<To*>(segment.to), segment.count).whole);
  }

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (only_if != nullptr && *only_if == 0) return;
    const Wide<From> scale = weighted_scale();
    tiles.for_each(thread,
                   [&](const Segment& segment, std::size_t tile) { copy_tile(segment, tile, thread.index, scale); });
  }

 private:
  [[nodiscard]] GRADSYNC_ANYWHERE Wide<From> weighted_scale() const {
    if (weight == nullptr) return given_scale;
    const double share = total != nullptr && *total != 0 ? *weight / *total : *weight;
    return static_cast<Wide<From>>(given_scale * share);
  }

  GRADSYNC_ANYWHERE void copy_tile(const Segment& segment, std::size_t tile, std::size_t thread,
                                   Wide<From> scale) const {
    const auto* from = static_cast<const From*>(segment.from);
    auto* to = static_cast<To*>(segment.to);
    const Runs<kLanes> runs(to, segment.count);
    using Lanes = std::array<From, kLanes>;
    for_each_run(
        tile, thread, runs.whole,
        [&](std::size_t run) { return from != nullptr ? load_lanes<kLanes>(from + runs.start_of(run)) : Lanes{}; },
        [&](std::size_t run, const Lanes& lanes) { store_lanes(transformed(lanes, scale), to + runs.start_of(run)); });
    if (tile == 0 && thread < runs.edges) {
      const std::size_t at = runs.edge(thread);
      store_lanes(transformed(from != nullptr ? load_lanes<1>(from + at) : std::array<From, 1>{}, scale), to + at);
    }
  }

  template <std::size_t Lanes>
  [[nodiscard]] GRADSYNC_ANYWHERE std::array<To, Lanes> transformed(const std::array<From, Lanes>& lanes,
                                                                    Wide<From> scale) const {
    if constexpr (std::is_same_v<From, std::byte>) {
      return lanes;
    } else {
      if constexpr (std::is_same_v<From, To>) {
        if (verbatim) return lanes;
      }
      std::array<To, Lanes> result{};
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < Lanes; ++i) result[i] = narrow<To>(widen(lanes[i]) * scale);
      return result;
    }
  }
};

}  // namespace gradsync::kernels
