#pragma once

#include <vector>

#include <gradsync/planning.hpp>

namespace gradsync::detail {

/// Time by size: straight between its knots and beyond the last, and never falling. The first knot is at size 0.
class Curve {
 public:
  /// At least two, by ascending size.
  explicit Curve(std::vector<AllreduceTime> knots) : knots_(std::move(knots)) {}

  [[nodiscard]] const std::vector<AllreduceTime>& knots() const { return knots_; }
  /// Of the piece that starts at knot `index`.
  [[nodiscard]] double slope(std::size_t index) const;
  double operator()(double size_bytes) const;

 private:
  std::vector<AllreduceTime> knots_;
};

/// Rejects figures that cannot be times.
void check_link(const Link& link);

/// What an allreduce takes in the scenario, by the bytes on the wire.
Curve allreduce_curve(const CostModel& model, const Scenario& scenario);
/// The type in which gradients of `dtype` travel to be summed.
DType wire_type(const CostModel& model, const Scenario& scenario, DType dtype);
/// What a bucket of this type takes, by its own bytes.
Curve bucket_curve(const CostModel& model, const Scenario& scenario, DType dtype);

}  // namespace gradsync::detail
