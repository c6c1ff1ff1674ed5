#pragma once

#include <vector>

#include <gradsync/planning.hpp>

#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// A synchronised pass, with its times scaled. They count from when all ranks began its forward pass.
struct PlayedPass {
  int rank = 0;
  double begin_us = 0;
  double end_us = 0;
  /// Of the accumulating passes before it.
  double accumulating_us = 0;
  /// The parameters in the order in which the Reducer stops waiting for them, and by parameter when that is.
  std::vector<ParameterId> order{};
  std::vector<double> settled_us{};
};

/// One pass for each rank that plays a different one, by ascending rank.
using PlayedStep = std::vector<PlayedPass>;

/// The trace's first synchronised steps. There is at least one.
std::vector<PlayedStep> played_steps(const Trace& trace, const ParameterTable& model, const Scenario& scenario);

}  // namespace gradsync::detail
