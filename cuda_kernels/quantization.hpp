// The 8-bit wire's format and arithmetic, which the host and the GPU follow to the bit.
//
// A span of a gradient is cut into *blocks* of 256 elements. A block's *scale* is its largest magnitude over 127, and
// an element's *code* is the element over the scale, rounded up or down at random so that it is right on average. On
// the wire a span is its codes followed by its blocks' scales in f32, each padded to 16 bytes. A block that holds Inf
// or NaN gets the scale NaN.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cuda_kernels/digest_term.hpp"

namespace gradsync::kernels {

inline constexpr std::size_t kBlockElements = 256;
inline constexpr std::size_t kCodeAlignment = 16;

constexpr std::size_t blocks_of(std::size_t count) { return (count + kBlockElements - 1) / kBlockElements; }
constexpr std::size_t padded(std::size_t size_bytes) {
  return (size_bytes + kCodeAlignment - 1) / kCodeAlignment * kCodeAlignment;
}
constexpr std::size_t coded_bytes(std::size_t count) {
  return padded(count) + padded(blocks_of(count) * sizeof(float));
}

struct CodedSpan {
  /// The elements that are not coded. Null stands for zeros.
  const void* from = nullptr;
  /// Where the result goes, or null. It may equal `from`.
  void* to = nullptr;
  std::size_t count = 0;
  /// Where the span's codes lie within a message.
  std::size_t offset_bytes = 0;
  /// Identifies the span's first element among all of the model's. The next element's is one more.
  std::uint64_t key = 0;

  [[nodiscard]] constexpr std::size_t codes_at(std::size_t block) const {
    return offset_bytes + (block * kBlockElements);
  }
  [[nodiscard]] constexpr std::size_t scale_at(std::size_t block) const {
    return offset_bytes + padded(count) + (block * sizeof(float));
  }
};

/// Sums terms in f32 and in order, and stores the sum. With a single term, that encodes or decodes it.
struct Recoding {
  static constexpr std::size_t kNoTerm = ~std::size_t{0};

  std::size_t term_count = 1;
  /// Term t is the message at `messages + t * stride_bytes`, except that `plain_term` is each span's `from`.
  const std::byte* messages = nullptr;
  std::size_t stride_bytes = 0;
  std::size_t plain_term = kNoTerm;
  /// If not null, the sum is coded into this message, and a span's `to` gets what those codes stand for.
  std::byte* coded_sum = nullptr;
  /// Each term is multiplied by this, unless there are `weights`.
  float factor = 1;
  /// Optional device pointers. Term t is multiplied by `weights[t]`, over `*total` unless that is null or 0.
  const double* weights = nullptr;
  const double* total = nullptr;
  std::uint64_t seed = 0;

  [[nodiscard]] constexpr float share_of(std::size_t term) const {
    if (weights == nullptr) return factor;
    return static_cast<float>(total != nullptr && *total != 0 ? weights[term] / *total : weights[term]);
  }
  /// Element i of the block is rounded by the random number `noise(counter + i)`.
  [[nodiscard]] constexpr std::uint32_t counter_of(const CodedSpan& span, std::size_t block) const {
    return static_cast<std::uint32_t>(digest_term(seed, span.key + (block * kBlockElements)));
  }
};

// An element is first rounded to a fixed-point number of scales with 16 fractional bits. Adding 16 random bits and
// dropping the fraction then rounds it up with the probability of that fraction.

inline constexpr std::int32_t kLargestCode = 127;
inline constexpr int kFractionBits = 16;
inline constexpr std::uint32_t kNoiseFactor1 = 0x7FEB352DU;
inline constexpr std::uint32_t kNoiseFactor2 = 0x846CA68BU;
inline constexpr std::uint32_t kMagnitudeMask = 0x7FFFFFFFU;

constexpr std::int32_t noise(std::uint32_t counter) {
  counter = (counter ^ (counter >> 16)) * kNoiseFactor1;
  return static_cast<std::int32_t>(((counter ^ (counter >> 15)) * kNoiseFactor2) >> (32 - kFractionBits));
}

struct BlockScale {
  float scale = 0;
  /// Turns an element into its fixed-point number. It is 0 if the block is not finite, whose codes are all 0.
  float to_fixed = 0;

  /// Takes the largest of the elements' bits without their signs. As integers, those put Inf and NaN above the rest.
  static constexpr BlockScale of(std::uint32_t largest_bits) {
    if (largest_bits >= 0x7F800000U) return {std::bit_cast<float>(0x7FC00000U), 0};
    // The floor keeps the reciprocal finite.
    const float largest = std::max(std::bit_cast<float>(largest_bits), 0x1p-100F);
    return {largest / static_cast<float>(kLargestCode), static_cast<float>(kLargestCode << kFractionBits) / largest};
  }
};

}  // namespace gradsync::kernels
