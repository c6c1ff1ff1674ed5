#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {

/// The values of busbw / algbw that the rounded figures allow. For an allreduce on n ranks it is 2 (n - 1) / n.
struct BusFactor {
  double least = 0;
  double most = std::numeric_limits<double>::infinity();

  [[nodiscard]] bool overlaps(const BusFactor& other) const { return least <= other.most && other.least <= most; }
  [[nodiscard]] BusFactor common_part(const BusFactor& other) const {
    return {std::max(least, other.least), std::min(most, other.most)};
  }
};

struct CheckedRows {
  /// By size in bytes, in place where the row has that.
  std::map<double, double> times_us{};
  /// How far each size's two times are apart, as a share of it.
  std::vector<double> scatter{};
  BusFactor factor{};
  /// Why the first row that fails its check does. Empty if none does.
  std::string fault{};
};

/// Reads the times of one run's rows. Each row carries its own check: algbw must be size / time, and busbw / algbw the
/// same throughout. That finds the columns, and the unit of time.
CheckedRows check_rows(const std::vector<const Row*>& rows, bool has_cpu_times);

}  // namespace gradsync::detail::nccl_log
