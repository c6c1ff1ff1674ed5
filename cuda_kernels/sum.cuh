#pragma once

#include "cuda_kernels/kernels.hpp"
#include "cuda_kernels/lanes.cuh"

namespace gradsync::kernels {

template <class T>
GRADSYNC_ANYWHERE Wide<T> weighted(T term, double weight) {
  return static_cast<Wide<T>>(unfused_product<double>(widen(term), weight));
}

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
        total[i] += sum.weights == nullptr ? widen(lanes[i]) : weighted(lanes[i], sum.weights[term]);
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

/// A thread takes one element of a result at a time, so a warp reads adjacent elements of a row.
template <class T>
struct RowKernel {
  RowSum sum;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    const std::size_t first = (thread.block * kBlockThreads) + thread.index;
    for (std::size_t at = first; at < sum.result_count * sum.width; at += thread.blocks * kBlockThreads) {
      const std::size_t result = at / sum.width;
      const T* column = static_cast<const T*>(sum.rows) + (at % sum.width);
      Wide<T> total = -0.0F;
      for (std::uint64_t term = sum.starts[result]; term < sum.starts[result + 1]; ++term) {
        total += weighted(column[sum.terms[term].row * sum.width], sum.terms[term].weight);
      }
      static_cast<T*>(sum.results)[at] = narrow<T>(static_cast<Wide<T>>(total / sum.divisor));
    }
  }
};

}  // namespace gradsync::kernels
