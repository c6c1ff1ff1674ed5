#pragma once

#include <cstddef>
#include <cstdint>

namespace gradsync::kernels {

struct RowTerm {
  /// The row's position in `RowSum::rows`.
  std::uint64_t row = 0;
  double weight = 1;
};

/// Sums rows of `width` elements into fewer rows. Result i is the sum of the terms from `starts[i]` to `starts[i + 1]`,
/// over `divisor`, with the arithmetic of the reference bits. Each result has at least one term.
struct RowSum {
  const void* rows = nullptr;
  void* results = nullptr;
  std::size_t width = 0;
  std::size_t result_count = 0;
  const std::uint64_t* starts = nullptr;
  const RowTerm* terms = nullptr;
  double divisor = 1;
};

}  // namespace gradsync::kernels
