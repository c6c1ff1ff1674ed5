#include "tools/cli/replay/player.hpp"

#include <chrono>
#include <stdexcept>
#include <thread>

namespace gradsync::cli {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds(Clock::duration duration) { return std::chrono::duration<double, std::milli>(duration).count(); }

/// Simulates the model's compute by sleeping or spinning until `recorded_us`, scaled, after `start`.
void compute_until(Clock::time_point start, double recorded_us, const ReplayOptions& options) {
  const std::chrono::duration<double, std::micro> scaled(recorded_us * options.time_scale);
  const auto end = start + std::chrono::duration_cast<Clock::duration>(scaled);
  if (options.compute == Compute::sleep) std::this_thread::sleep_until(end);
  while (options.compute == Compute::spin && Clock::now() < end) {
  }
}

}  // namespace

PlayedPass play(const ScheduledPass& scheduled, bool step_agreement, Reducer& reducer, GradientSet& gradients,
                const ReplayOptions& options) {
  const TracePass& pass = *scheduled.pass;
  const bool agrees = step_agreement && pass.sync;
  compute_until(Clock::now(), pass.forward_us, options);

  // Backward is blocked while it is inside the Reducer, so that exposed time delays every later hook.
  const auto start = Clock::now();
  reducer.begin(agrees ? PassOptions{.step = scheduled.step_number, .weight = pass.weight}
                       : PassOptions{.sync = pass.sync});
  auto exposed = Clock::now() - start;
  for (const TraceFiring& firing : pass.ready) {
    compute_until(start + exposed, firing.at_us, options);
    const HookOptions hook = gradients.fire(firing.parameter);
    const auto called = Clock::now();
    reducer.mark_ready(firing.parameter, hook);
    exposed += Clock::now() - called;
  }
  compute_until(start + exposed, pass.backward_us, options);

  const auto called = Clock::now();
  const Step step = agrees && pass.abandon ? reducer.abandon() : reducer.finish();
  step.synchronize();
  const auto end = Clock::now();
  return {step, milliseconds(end - start), milliseconds(exposed + (end - called)), start};
}

PlayedPass join(Reducer& reducer) {
  const auto start = Clock::now();
  const std::optional<Step> step = reducer.join();
  if (!step) throw std::runtime_error("all ranks are reported to be out of data, but the trace goes on");
  step->synchronize();
  return {*step, 0, 0, start};
}

}  // namespace gradsync::cli
