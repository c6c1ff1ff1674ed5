#pragma once

#include <vector>

#include <gradsync/planning.hpp>

namespace gradsync::detail {

/// Time as a piecewise linear, non-decreasing function of size. The first knot is at size 0, and the last segment
/// extends without end.
class Curve {
 public:
  /// Needs at least two knots, sorted by size.
  explicit Curve(std::vector<AllreduceTime> knots) : knots_(std::move(knots)) {}

  [[nodiscard]] const std::vector<AllreduceTime>& knots() const { return knots_; }
  /// The slope of the segment that starts at knot `index`.
  [[nodiscard]] double slope(std::size_t index) const;
  double operator()(double size_bytes) const;

 private:
  std::vector<AllreduceTime> knots_;
};

/// Whether `value` is in [min, max]. NaN is not.
constexpr bool within(double value, double min, double max) { return value >= min && value <= max; }
/// Rejects a link whose ranks, hosts, sizes or times are out of range.
void check_link(const Link& link);

/// The time of an allreduce in the scenario, as a function of the bytes on the wire.
Curve allreduce_curve(const CostModel& costs, const Scenario& scenario);
/// The type in which gradients of `dtype` travel to be summed.
DType wire_type(const CostModel& costs, const Scenario& scenario, DType dtype);
/// The time to reduce a bucket of `dtype`, as a function of its size in that type.
Curve bucket_curve(const CostModel& costs, const Scenario& scenario, DType dtype);

}  // namespace gradsync::detail
