#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {

/// The range of busbw / algbw that the rounded numbers allow. For an allreduce on n ranks it is 2 (n - 1) / n.
struct BusFactor {
  double min = 0;
  double max = std::numeric_limits<double>::infinity();

  [[nodiscard]] bool overlaps(const BusFactor& other) const { return min <= other.max && other.min <= max; }
  [[nodiscard]] BusFactor intersection(const BusFactor& other) const {
    return {std::max(min, other.min), std::min(max, other.max)};
  }
};

struct CheckedRows {
  /// Time by size in bytes: the in-place time if the row has one.
  std::map<double, double> times_us{};
  /// For each size, the relative difference between the out-of-place and in-place times.
  std::vector<double> spreads{};
  BusFactor factor{};
  /// The error message for the first invalid row, or empty.
  std::string error{};
};

/// Reads the times of one run's rows. In a valid row algbw is size / time, and busbw / algbw is the same in all rows.
/// Those two rules locate the columns, determine the unit of time and detect corrupted rows.
CheckedRows check_rows(const std::vector<const Row*>& rows, bool has_cpu_times);

}  // namespace gradsync::detail::nccl_log
