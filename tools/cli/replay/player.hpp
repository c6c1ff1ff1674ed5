#pragma once

#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>

#include "tools/cli/common/gradient_set.hpp"
#include "tools/cli/replay/options.hpp"
#include "tools/cli/replay/schedule.hpp"

namespace gradsync::cli {

struct PlayedPass {
  Step step;
  /// The time from `begin` until the gradients were reduced.
  double step_ms = 0;
  /// The part of `step_ms` spent inside the Reducer's calls.
  double exposed_ms = 0;
  std::chrono::steady_clock::time_point began{};
  /// The time before `begin`: forward, and any allgather of the weights.
  double forward_ms = 0;
};

/// Plays one pass on this rank in real time, from forward to `finish`. Call `gradients.write` first. `weights` are
/// gathered for forward, unless they are null.
PlayedPass play(const ScheduledPass& scheduled, bool step_agreement, Reducer& reducer, GradientSet& gradients,
                const std::vector<Buffer>* weights, const ReplayOptions& options);
/// Takes part in the other ranks' step after this rank has run out of data, like DDP's join().
PlayedPass join(Reducer& reducer, const std::vector<Buffer>* weights, const ReplayOptions& options);

}  // namespace gradsync::cli
