#pragma once

#include <vector>

#include <gradsync/planning.hpp>

#include "reducer/tuning/curve.hpp"

namespace gradsync::detail {

/// Whether `value` is in [min, max]. NaN is not.
constexpr bool within(double value, double min, double max) { return value >= min && value <= max; }
/// Rejects a link whose ranks, hosts, sizes or times are out of range.
void check_link(const Link& link);
/// Returns all measurements of the link between hosts, or of that within a host.
std::vector<const Link*> measurements_of(const CostModel& costs, bool between_hosts);

/// The time of an allreduce in the scenario, as a function of the bytes on the wire.
Curve allreduce_curve(const CostModel& costs, const Scenario& scenario);
/// The type in which gradients of `dtype` travel to be summed.
DType wire_type(const CostModel& costs, const Scenario& scenario, DType dtype);
/// The time to reduce a bucket of `dtype`, as a function of its size in that type.
Curve bucket_curve(const CostModel& costs, const Scenario& scenario, DType dtype);

}  // namespace gradsync::detail
