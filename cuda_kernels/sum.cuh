// The body of the rank-order sum.
#pragma once

#include "cuda_kernels/kernels.hpp"
#include "cuda_kernels/lanes.cuh"

namespace gradsync::kernels {

template <class T>
struct SumKernel {
  static constexpr std::size_t kLanes = kVectorBytes / sizeof(T);

  OrderedSum sum;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    const Runs<kLanes> runs(static_cast<T*>(sum.result), sum.count);
    const std::size_t first = (thread.block * kBlockThreads) + thread.index;
    for (std::size_t run = first; run < runs.whole; run += thread.blocks * kBlockThreads) {
      add_up<kLanes>(runs.start_of(run));
    }
    if (first < runs.edges) add_up<1>(runs.edge(first));
  }

 private:
  template <std::size_t Lanes>
  GRADSYNC_ANYWHERE void add_up(std::size_t at) const {
    // Negative zero is the one start that changes no sum, not even that of negative zeros.
    std::array<Wide<T>, Lanes> total{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < Lanes; ++i) total[i] = -0.0F;
    for (std::size_t term = 0; term < sum.term_count; ++term) {
      const auto lanes = load_lanes<Lanes>(static_cast<const T*>(sum.terms) + (term * sum.stride) + at);
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < Lanes; ++i) total[i] += widen(lanes[i]);
    }
    std::array<T, Lanes> result{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < Lanes; ++i) {
      result[i] = narrow<T>(total[i] / static_cast<Wide<T>>(sum.divisor) * static_cast<Wide<T>>(sum.scale));
    }
    store_lanes(result, static_cast<T*>(sum.result) + at);
  }
};

}  // namespace gradsync::kernels
