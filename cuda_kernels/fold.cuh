// The bodies of the kernels that compute norms and digests. Their threads never synchronise with each other.
#pragma once

#include <cmath>

#include "cuda_kernels/digest_term.hpp"
#include "cuda_kernels/kernels.hpp"
#include "cuda_kernels/tiles.cuh"

namespace gradsync::kernels {

/// Calls `visit(element, index)` for a thread's part of a tile. The 128-bit runs start at element 0, whatever its
/// alignment, so the order of the visits depends only on the number of elements.
template <class T, class Visit>
GRADSYNC_ANYWHERE void read_tile(const Segment& segment, std::size_t tile, std::size_t thread, Visit visit) {
  constexpr std::size_t kLanes = kVectorBytes / sizeof(T);
  const auto* from = static_cast<const T*>(segment.from);
  const std::size_t whole = segment.count / kLanes;
  for_each_run(
      tile, thread, whole, [&](std::size_t run) { return load_lanes<kLanes>(from + (run * kLanes)); },
      [&](std::size_t run, const std::array<T, kLanes>& lanes) {
        GRADSYNC_UNROLL
        for (std::size_t lane = 0; lane < kLanes; ++lane) visit(lanes[lane], (run * kLanes) + lane);
      });
  const std::size_t last = (whole * kLanes) + thread;
  if (tile == 0 && last < segment.count) visit(load_lanes<1>(from + last)[0], last);
}

template <class T>
struct SquaresKernel {
  /// The partial sums, one for each thread of the grid.
  double* partials = nullptr;
  Tiles tiles;

  static std::size_t tiles_of(const Segment& segment) { return tiles_for(segment.count * sizeof(T) / kVectorBytes); }

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    double sum = 0;
    tiles.for_each(thread, [&](const Segment& segment, std::size_t tile) {
      read_tile<T>(segment, tile, thread.index, [&](T element, std::size_t /*index*/) {
        const double value = widen(element);
        sum += value * value;
      });
    });
    partials[(thread.block * kBlockThreads) + thread.index] += sum;
  }
};

/// Runs as one block, in which each thread adds up one column of the partial sums.
struct SubtotalKernel {
  const double* partials = nullptr;
  double* subtotals = nullptr;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    static_assert(kSubtotals == kBlockThreads);
    double sum = 0;
    for (std::size_t at = 0; at < kPartials; at += kSubtotals) sum += partials[at + thread.index];
    subtotals[thread.index] = sum;
  }
};

/// Runs as one block, whose first thread adds up the subtotals and takes the square root.
struct RootKernel {
  const double* subtotals = nullptr;
  double* result = nullptr;
  double* copy = nullptr;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (thread.index != 0) return;
    double sum = 0;
    for (std::size_t i = 0; i < kSubtotals; ++i) sum += subtotals[i];
    result[0] = copy[0] = std::sqrt(sum);
    result[1] = copy[1] = sum <= std::numeric_limits<double>::max() ? 0 : 1;
  }
};

/// `Word` is the unsigned integer as wide as an element.
template <class Word>
struct DigestKernel {
  Tiles tiles;

  static std::size_t tiles_of(const Segment& segment) { return tiles_for(segment.count * sizeof(Word) / kVectorBytes); }

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    std::uint64_t sum = 0;
    void* digest = nullptr;
    tiles.for_each(thread, [&](const Segment& segment, std::size_t tile) {
      if (segment.to != digest) {
        add(digest, sum);
        sum = 0;
        digest = segment.to;
      }
      read_tile<Word>(segment, tile, thread.index, [&](Word bits, std::size_t at) { sum += digest_term(bits, at); });
    });
    add(digest, sum);
  }

 private:
  static GRADSYNC_ANYWHERE void add(void* digest, std::uint64_t sum) {
    if (sum == 0) return;
#ifdef __CUDA_ARCH__
    atomicAdd(static_cast<unsigned long long*>(digest), sum);
#else
    *static_cast<std::uint64_t*>(digest) += sum;
#endif
  }
};

}  // namespace gradsync::kernels
