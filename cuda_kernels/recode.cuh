// The kernel of the 8-bit wire. A warp takes a block of elements at a time, and each of its threads takes eight of
// them.
#pragma once

#include <cmath>

#include "cuda_kernels/kernels.hpp"
#include "cuda_kernels/tiles.cuh"

namespace gradsync::kernels {

struct RecodeKernel {
  static constexpr std::size_t kWarpThreads = 32;
  static constexpr std::size_t kLanes = kBlockElements / kWarpThreads;
  static constexpr std::size_t kWarps = kBlockThreads / kWarpThreads;
  static constexpr std::size_t kBlocksPerTile = 2 * kWarps;

  Recoding recoding;
  /// The type is not a template argument, because the branches on it are uniform and cheaper than three kernels' code.
  Type type = Type::f32;
  TilesOf<CodedSpan> tiles;

  static std::size_t tiles_of(const CodedSpan& span) {
    return (blocks_of(span.count) + kBlocksPerTile - 1) / kBlocksPerTile;
  }

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    tiles.for_each(thread, [&](const CodedSpan& span, std::size_t tile) {
      const std::size_t end = std::min(blocks_of(span.count), (tile + 1) * kBlocksPerTile);
      GRADSYNC_NO_UNROLL
      for (std::size_t block = (tile * kBlocksPerTile) + (thread.index / kWarpThreads); block < end; block += kWarps) {
        recode_block(span, block, thread.index % kWarpThreads);
      }
    });
  }

 private:
  using Values = std::array<float, kLanes>;

  /// One thread's elements of a block. Those beyond the end of the span count as zeros.
  struct Run {
    std::size_t block;
    std::size_t begin;
    unsigned count;

    GRADSYNC_ANYWHERE Run(const CodedSpan& span, std::size_t index, std::size_t thread)
        : block(index),
          begin((index * kBlockElements) + (thread * kLanes)),
          count(static_cast<unsigned>(std::min(span.count, begin + kLanes) - std::min(span.count, begin))) {}
  };

  GRADSYNC_ANYWHERE void recode_block(const CodedSpan& span, std::size_t block, std::size_t thread) const {
#ifdef __CUDA_ARCH__
    const Run run(span, block, thread);
    const Values sums = add_terms(span, run);
    std::uint32_t largest = largest_bits(sums);
    for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
      largest = std::max(largest, __shfl_xor_sync(~0U, largest, distance));
    }
    store(span, run, sums, largest);
#else
    // On the host, threads run one after another, so the first does the work of its whole warp.
    if (thread != 0) return;
    std::array<Values, kWarpThreads> sums{};
    std::uint32_t largest = 0;
    for (std::size_t each = 0; each < kWarpThreads; ++each) {
      sums[each] = add_terms(span, Run(span, block, each));
      largest = std::max(largest, largest_bits(sums[each]));
    }
    for (std::size_t each = 0; each < kWarpThreads; ++each) store(span, Run(span, block, each), sums[each], largest);
#endif
  }

  [[nodiscard]] GRADSYNC_ANYWHERE Values add_terms(const CodedSpan& span, const Run& run) const {
    Values sums{};
    if (run.count == 0) return sums;
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kLanes; ++i) sums[i] = -0.0F;
    GRADSYNC_NO_UNROLL
    for (std::size_t term = 0; term < recoding.term_count; ++term) {
      float factor = recoding.share_of(term);
      Values values{};
      if (term != recoding.plain_term) {
        const std::byte* message = recoding.messages + (term * recoding.stride_bytes);
        factor *= *reinterpret_cast<const float*>(message + span.scale_at(run.block));
        const std::uint64_t codes = *reinterpret_cast<const std::uint64_t*>(message + span.offset_bytes + run.begin);
        GRADSYNC_UNROLL
        for (std::size_t i = 0; i < kLanes; ++i)
          values[i] = i < run.count ? static_cast<float>(static_cast<std::int8_t>(codes >> (8 * i))) : 0;
      } else if (span.from != nullptr) {
        with_type(
            [&](auto zero) { values = load(static_cast<const decltype(zero)*>(span.from) + run.begin, run.count); });
      }
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < kLanes; ++i) sums[i] += unfused_product(values[i], factor);
    }
    return sums;
  }

  static GRADSYNC_ANYWHERE std::uint32_t largest_bits(const Values& values) {
    std::uint32_t largest = 0;
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kLanes; ++i)
      largest = std::max(largest, std::bit_cast<std::uint32_t>(values[i]) & kMagnitudeMask);
    return largest;
  }

  GRADSYNC_ANYWHERE void store(const CodedSpan& span, const Run& run, Values values, std::uint32_t largest) const {
    if (run.count == 0) return;
    if (recoding.coded_sum != nullptr) {
      const BlockScale block = BlockScale::of(largest);
      const auto first = static_cast<std::uint32_t>(run.begin % kBlockElements);
      const std::uint32_t counter = recoding.counter_of(span, run.block) + first;
      std::uint64_t codes = 0;
      GRADSYNC_UNROLL
      for (unsigned i = 0; i < kLanes; ++i) {
        const auto fixed = static_cast<std::int32_t>(block.to_fixed == 0 ? 0 : rintf(values[i] * block.to_fixed));
        const std::int32_t code =
            std::clamp((fixed + noise(counter + i)) >> kFractionBits, -kLargestCode, +kLargestCode);
        codes |= std::uint64_t{static_cast<std::uint8_t>(code)} << (8 * i);
        values[i] = static_cast<float>(code) * block.scale;
      }
      *reinterpret_cast<std::uint64_t*>(recoding.coded_sum + span.offset_bytes + run.begin) = codes;
      if (first == 0) *reinterpret_cast<float*>(recoding.coded_sum + span.scale_at(run.block)) = block.scale;
    }
    if (span.to == nullptr) return;
    with_type([&](auto zero) { save(values, static_cast<decltype(zero)*>(span.to) + run.begin, run.count); });
  }

  template <class Call>
  GRADSYNC_ANYWHERE void with_type(Call call) const {
    if (type == Type::f32) return call(float{});
    type == Type::f16 ? call(F16{}) : call(BF16{});
  }

  template <class T>
  static GRADSYNC_ANYWHERE Values load(const T* from, unsigned count) {
    Values values{};
    if (count == kLanes) {
      const auto lanes = load_lanes<kLanes>(from);
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < kLanes; ++i) values[i] = widen(lanes[i]);
    } else {
      GRADSYNC_UNROLL
      for (std::size_t i = 0; i < kLanes; ++i) values[i] = i < count ? widen(from[i]) : 0;
    }
    return values;
  }

  template <class T>
  static GRADSYNC_ANYWHERE void save(const Values& values, T* to, unsigned count) {
    std::array<T, kLanes> lanes{};
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kLanes; ++i) lanes[i] = narrow<T>(values[i]);
    if (count == kLanes && misalignment(to) == 0) return store_lanes(lanes, to);
    GRADSYNC_UNROLL
    for (std::size_t i = 0; i < kLanes; ++i) {
      if (i < count) to[i] = lanes[i];
    }
  }
};

}  // namespace gradsync::kernels
