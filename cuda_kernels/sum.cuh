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
  /// Multiplies with its own rounding. nvcc would otherwise fuse it into an FMA, and differ from the host's bits.
  static GRADSYNC_ANYWHERE Wide<T> product(double term, double weight) {
#ifdef __CUDA_ARCH__
    return static_cast<Wide<T>>(__dmul_rn(term, weight));
#else
    return static_cast<Wide<T>>(term * weight);
#endif
  }

  template <std::size_t Lanes>
  GRADSYNC_ANYWHERE void add_up(std::size_t at) const {
    // Start from -0, because it is the identity of addition: starting from +0 would turn a sum of -0 into +0.
    std::array<Wide<T>, Lanes> total{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < Lanes; ++i) total[i] = -0.0F;
    for (std::size_t term = 0; term < sum.term_count; ++term) {
      const bool apart = sum.last_term != nullptr && term + 1 == sum.term_count;
      const T* from =
          apart ? static_cast<const T*>(sum.last_term) : static_cast<const T*>(sum.terms) + (term * sum.stride);
      const auto lanes = load_lanes<Lanes>(from + at);
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < Lanes; ++i) {
        total[i] += sum.weights == nullptr ? widen(lanes[i]) : product(widen(lanes[i]), sum.weights[term]);
      }
    }
    std::array<T, Lanes> result{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < Lanes; ++i) {
      const Wide<T> quotient = sum.total != nullptr && *sum.total != 0 ? static_cast<Wide<T>>(total[i] / *sum.total)
                                                                       : total[i] / static_cast<Wide<T>>(sum.divisor);
      result[i] = narrow<T>(quotient * static_cast<Wide<T>>(sum.scale));
    }
    store_lanes(result, static_cast<T*>(sum.result) + at);
  }
};

}  // namespace gradsync::kernels
