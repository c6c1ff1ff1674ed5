#pragma once

#include <vector>

#include <gradsync/planning.hpp>

#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// One rank's synchronised backward pass. Times are scaled, and count from the start of forward on all ranks.
struct PlayedPass {
  int rank = 0;
  double begin_us = 0;
  double end_us = 0;
  /// The total time of the gradient accumulation passes before this one.
  double accumulating_us = 0;
  /// The order in which the gradients become ready, and by parameter id when. Unused ones count as ready at the end.
  std::vector<ParameterId> order{};
  std::vector<double> ready_us{};
};

/// The passes of one step, sorted by rank. Ranks that play the same trace line share one entry.
using PlayedStep = std::vector<PlayedPass>;

/// Returns the trace's first synchronised steps, and rejects a trace that has none.
std::vector<PlayedStep> played_steps(const Trace& trace, const ParameterTable& parameters, const Scenario& scenario);

}  // namespace gradsync::detail
