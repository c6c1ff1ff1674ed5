// Comparing an operation across the ranks by one maximum of two words.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>

#include "comm/health/failure.hpp"
#include "comm/health/signature.hpp"

namespace gradsync::detail {

/// The bits of each word that hold the digest. Those below them hold the rank.
inline constexpr std::uint64_t kComparedBits = ((std::uint64_t{1} << 40) - 1) << 22;

/// Their maxima over the ranks are the largest digest and the smallest, each with a rank that brought it.
inline std::array<std::uint64_t, 2> comparison_words(const Signature& signature, int rank) {
  const auto own = static_cast<std::uint64_t>(rank);
  return {(signature.digest & kComparedBits) | own, (~signature.digest & kComparedBits) | own};
}

inline bool all_equal(const std::array<std::uint64_t, 2>& maxima) {
  return ((maxima[0] ^ ~maxima[1]) & kComparedBits) == 0;
}

/// For maxima that are not `all_equal`.
inline Finding explain_comparison(const Signature& signature, const std::array<std::uint64_t, 2>& maxima, int rank,
                                  int size) {
  const auto first = std::min(maxima[0] & ~kComparedBits, maxima[1] & ~kComparedBits);
  const auto second = std::max(maxima[0] & ~kComparedBits, maxima[1] & ~kComparedBits);
  // The words are anything at all if another rank was not comparing, but reducing a bucket.
  if (first == second || second >= static_cast<std::uint64_t>(size)) {
    return {fmt::format("rank {} issued {}, but another rank has failed or {}", rank, signature.text(), kOrderRule)};
  }
  return {fmt::format("rank {} and rank {} issued different operations; that of rank {} is {}", first, second, rank,
                      signature.text()),
          {static_cast<int>(first), static_cast<int>(second)}};
}

}  // namespace gradsync::detail
