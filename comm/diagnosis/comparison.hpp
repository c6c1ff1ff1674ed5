#pragma once

#include <fmt/core.h>

#include <array>
#include <cstdint>

#include "comm/diagnosis/signature.hpp"

namespace gradsync::detail {

/// For `Diagnostics::check_operations`: fails the group unless all ranks bring the same signature.
/// `reduce_max(values)` returns the maxima of two values over the ranks.
template <class ReduceMax>
void compare_across_ranks(const Signature& signature, int rank, const Wait& wait, ReduceMax reduce_max) {
  // The largest digest and the smallest, each with a rank that brought it.
  constexpr std::int64_t kRanks = std::int64_t{1} << 22;
  constexpr std::int64_t kLargest = (std::int64_t{1} << 40) - 1;
  const auto digest = static_cast<std::int64_t>(signature.digest & kLargest);
  const auto [high, low] = reduce_max(std::array{(digest * kRanks) + rank, ((kLargest - digest) * kRanks) + rank});
  if (high / kRanks == kLargest - (low / kRanks)) return;
  const auto first = static_cast<int>(std::min(high % kRanks, low % kRanks));
  const auto second = static_cast<int>(std::max(high % kRanks, low % kRanks));
  wait.fail_with_inquiry(fmt::format("rank {} and rank {} issued different operations; that of rank {} is {}", first,
                                     second, rank, signature.text()),
                         {first, second});
}

}  // namespace gradsync::detail
