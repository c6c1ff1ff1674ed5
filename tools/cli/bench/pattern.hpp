#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// Test data for checking results: integers so small that their sum over the ranks is exact in every dtype and in any
/// order. They repeat with a prime period, so that a misplaced block is detected.
class Pattern {
 public:
  Pattern(const Memory& memory, int ranks) : memory_(memory), ranks_(ranks) {}

  [[nodiscard]] std::vector<double> of_rank(int rank) const;
  /// `of_rank` times the world size, so that the mean over the ranks equals `sum`.
  [[nodiscard]] std::vector<double> to_average(int rank) const;
  [[nodiscard]] std::vector<double> sum() const;

  void write(const Buffer& buffer, std::span<const double> values) const;
  /// Counts the elements that differ from the repeating `values`. The buffer starts at the pattern's index `begin`.
  [[nodiscard]] std::uint64_t count_wrong(const Buffer& buffer, std::span<const double> values,
                                          std::size_t begin = 0) const;
  /// As `count_wrong`, but allows the rounding error of a mean.
  [[nodiscard]] std::uint64_t count_wrong_mean(const Buffer& buffer, std::span<const double> values) const;

 private:
  [[nodiscard]] std::uint64_t compare_to(const Buffer& buffer, std::span<const double> values, std::size_t begin,
                                         int roundings) const;

  const Memory& memory_;
  int ranks_;
};

}  // namespace gradsync::cli
