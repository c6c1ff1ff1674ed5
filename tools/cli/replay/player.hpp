#pragma once

#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>

#include "tools/cli/common/gradient_set.hpp"
#include "tools/cli/replay/options.hpp"
#include "tools/cli/replay/schedule.hpp"

namespace gradsync::cli {

struct Played {
  Step step;
  /// From `begin` until the gradients were reduced.
  double step_ms = 0;
  /// The part of that spent in the Reducer's calls.
  double exposed_ms = 0;
  std::chrono::steady_clock::time_point began{};
};

/// Plays one pass on this rank against the clock, from forward to `finish`. Its values must have been written.
Played play(const Turn& turn, bool step_agreement, Reducer& reducer, GradientSet& gradients,
            const ReplayOptions& options);
/// For a rank that has run out of data while others have not.
Played join(Reducer& reducer);

}  // namespace gradsync::cli
