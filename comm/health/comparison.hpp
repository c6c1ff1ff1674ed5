// Checks that all ranks issued the same collective, with one max-allreduce of two words. The first word holds a digest
// of the collective and the second its complement, so the maxima give the largest and the smallest digest. The low bits
// of each word carry the rank, so a mismatch also names two ranks that disagree.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>

#include "comm/health/failure.hpp"
#include "comm/health/signature.hpp"

namespace gradsync::detail {

/// The bits of each word that hold the digest. Those below them hold the rank.
inline constexpr std::uint64_t kComparedBits = ((std::uint64_t{1} << 40) - 1) << 22;

inline std::array<std::uint64_t, 2> comparison_words(const Signature& signature, int rank) {
  const auto own = static_cast<std::uint64_t>(rank);
  return {(signature.digest & kComparedBits) | own, (~signature.digest & kComparedBits) | own};
}

inline bool all_equal(const std::array<std::uint64_t, 2>& maxima) {
  return ((maxima[0] ^ ~maxima[1]) & kComparedBits) == 0;
}

/// Describes the mismatch when `all_equal(maxima)` is false.
inline Finding explain_comparison(const Signature& signature, const std::array<std::uint64_t, 2>& maxima, int rank,
                                  int size) {
  const auto first = std::min(maxima[0] & ~kComparedBits, maxima[1] & ~kComparedBits);
  const auto second = std::max(maxima[0] & ~kComparedBits, maxima[1] & ~kComparedBits);
  // The words are garbage if another rank's matching NCCL call was a bucket's allreduce and not this comparison.
  if (first == second || second >= static_cast<std::uint64_t>(size)) {
    return {fmt::format("rank {} issued {}, but another rank has failed or {}", rank, signature.text(), kOrderRule)};
  }
  return {fmt::format("rank {} and rank {} issued different operations; that of rank {} is {}", first, second, rank,
                      signature.text()),
          {static_cast<int>(first), static_cast<int>(second)}};
}

}  // namespace gradsync::detail
