#pragma once

#include <vector>

#include "reducer/tuning/curve.hpp"

namespace gradsync::detail {

/// The gradients of one dtype, in the order in which they become ready.
struct GradientSequence {
  std::vector<ParameterId> ids;
  std::vector<double> ready_us;
  /// The prefix sums of the sizes, so it has one more entry.
  std::vector<double> before_bytes;
  Curve cost;
};

/// A bucket is extended as long as it would still finish in time if it took this many times as long.
inline constexpr double kSafetyFactor = 1.5;

/// Returns the plan that ends soonest, among all that cut each sequence into buckets and interleave those in any way.
/// Buckets that have slack are extended up to `cap_bytes`.
Plan split_interleaved(const std::vector<GradientSequence>& sequences, double cap_bytes);

}  // namespace gradsync::detail
