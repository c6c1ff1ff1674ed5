#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// Data to check results by: whole numbers so small that their sum over the ranks is exact in every type and in any
/// order. They repeat with a prime period, so that a misplaced block shows.
class Pattern {
 public:
  Pattern(const Memory& memory, int ranks) : memory_(memory), ranks_(ranks) {}

  [[nodiscard]] std::vector<double> of_rank(int rank) const;
  /// Those times the number of ranks, so that their mean is the `sum`.
  [[nodiscard]] std::vector<double> to_average(int rank) const;
  [[nodiscard]] std::vector<double> sum() const;

  void write(const Buffer& buffer, std::span<const double> values) const;
  /// How many elements differ from the values, where the buffer starts at their number `begin`.
  [[nodiscard]] std::uint64_t count_wrong(const Buffer& buffer, std::span<const double> values,
                                          std::size_t begin = 0) const;
  /// Likewise, allowing for the rounding of a mean.
  [[nodiscard]] std::uint64_t count_wrong_mean(const Buffer& buffer, std::span<const double> values) const;

 private:
  [[nodiscard]] std::uint64_t compare_to(const Buffer& buffer, std::span<const double> values, std::size_t begin,
                                         int roundings) const;

  const Memory& memory_;
  int ranks_;
};

}  // namespace gradsync::cli
