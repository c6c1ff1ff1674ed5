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

/// Returns a `Work` for each parameter with `overlap_forward`. Otherwise it waits for the whole allgather, and returns
/// none.
std::vector<Work> gather(Reducer& reducer, const std::vector<Buffer>* weights, const ReplayOptions& options) {
  if (weights == nullptr) return {};
  if (options.overlap_forward) return reducer.allgather_in_forward_order(*weights);
  reducer.allgather_shards(*weights).synchronize();
  return {};
}

/// Shares out forward's time among the parameters, in proportion to the time that backward takes up to each one's
/// hooks.
std::vector<double> forward_us_by_parameter(const TracePass& pass, std::size_t parameter_count) {
  std::vector<double> shares_us(parameter_count);
  double reached_us = 0;
  for (const TraceFiring& firing : pass.ready) {
    shares_us[firing.parameter] += std::max(0.0, firing.at_us - reached_us);
    reached_us = std::max(reached_us, firing.at_us);
  }
  for (double& share_us : shares_us) {
    share_us = pass.forward_us * (reached_us > 0 ? share_us / reached_us : 1 / static_cast<double>(parameter_count));
  }
  return shares_us;
}

/// Runs forward in registration order, in which each parameter first waits for its `Work`, if there are any.
void forward(const TracePass& pass, const std::vector<Work>& gathers, const ReplayOptions& options) {
  if (gathers.empty()) return compute_until(Clock::now(), pass.forward_us, options);
  const std::vector<double> shares_us = forward_us_by_parameter(pass, gathers.size());
  auto start = Clock::now();
  double computed_us = 0;
  for (ParameterId id = 0; id < gathers.size(); ++id) {
    const auto called = Clock::now();
    gathers[id].synchronize();
    start += Clock::now() - called;
    compute_until(start, computed_us += shares_us[id], options);
  }
}

}  // namespace

PlayedPass play(const ScheduledPass& scheduled, bool step_agreement, Reducer& reducer, GradientSet& gradients,
                const std::vector<Buffer>* weights, const ReplayOptions& options) {
  const TracePass& pass = *scheduled.pass;
  const bool agrees = step_agreement && pass.sync;
  const auto entered = Clock::now();
  forward(pass, gather(reducer, weights, options), options);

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
  return {step, milliseconds(end - start), milliseconds(exposed + (end - called)), start,
          milliseconds(start - entered)};
}

PlayedPass join(Reducer& reducer, const std::vector<Buffer>* weights, const ReplayOptions& options) {
  for (const Work& work : gather(reducer, weights, options)) work.synchronize();
  const auto start = Clock::now();
  const std::optional<Step> step = reducer.join();
  if (!step) throw std::runtime_error("all ranks are reported to be out of data, but the trace goes on");
  step->synchronize();
  return {*step, 0, 0, start};
}

}  // namespace gradsync::cli
