#include "reducer/tuning/played_steps.hpp"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "comm/base/reject.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/step/window.hpp"
#include "reducer/tuning/cost.hpp"

namespace gradsync::detail {
namespace {

constexpr std::size_t kMaxSteps = 100;
/// Bounds the work for models with very many parameters: no further step is played after this many hooks.
constexpr std::size_t kMaxHooks = 1'000'000;

PlayedPass play_hooks(const TracePass& pass, const ParameterTable& parameters, double time_scale) {
  PlayedPass played{.begin_us = pass.forward_us * time_scale};
  played.end_us = played.begin_us + (pass.backward_us * time_scale);
  Window window(parameters);
  std::vector<double> fired_us(parameters.size());
  double now_us = played.begin_us;
  for (const TraceFiring& firing : pass.ready) {
    parameters.check_id("the trace", firing.parameter);
    now_us = std::max(now_us, played.begin_us + (firing.at_us * time_scale));
    if (window.fire(firing.parameter, nullptr) == Window::HookResult::last) fired_us[firing.parameter] = now_us;
  }
  played.end_us = std::max(played.end_us, now_us);
  played.order = complete_order(window.order(), parameters.size());
  played.ready_us.assign(parameters.size(), played.end_us);
  for (const ParameterId id : window.order()) played.ready_us[id] = fired_us[id];
  return played;
}

/// The trace lines of one step that `ranks` ranks play, keyed by the lowest rank that plays each.
std::map<int, const TracePass*> lines_by_rank(std::span<const TracePass> lines, int ranks) {
  std::map<int, const TracePass*> played;
  for (const TracePass& pass : lines) {
    if (pass.rank && *pass.rank < ranks) played[*pass.rank] = &pass;
  }
  int spare = 0;
  while (played.contains(spare)) ++spare;
  if (!lines.front().rank && spare < ranks) played[spare] = &lines.front();
  return played;
}

}  // namespace

std::vector<PlayedStep> played_steps(const Trace& trace, const ParameterTable& parameters, const Scenario& scenario) {
  if (!within(scenario.time_scale, 0, 1e9)) reject("the time scale cannot be {}", scenario.time_scale);
  std::vector<PlayedStep> steps;
  std::map<int, double> accumulating_us;
  std::size_t hooks = 0;
  for (auto first = trace.passes.begin();
       first != trace.passes.end() && steps.size() < kMaxSteps && hooks < kMaxHooks;) {
    const auto last =
        std::find_if(first, trace.passes.end(), [&](const TracePass& pass) { return pass.step != first->step; });
    PlayedStep step;
    for (const auto& [rank, pass] : lines_by_rank({first, last}, scenario.ranks)) {
      if (!pass->sync) {
        accumulating_us[rank] += (pass->forward_us + pass->backward_us) * scenario.time_scale;
        continue;
      }
      step.push_back(play_hooks(*pass, parameters, scenario.time_scale));
      step.back().rank = rank;
      step.back().accumulating_us = std::exchange(accumulating_us[rank], 0);
      hooks += parameters.size();
    }
    if (!step.empty()) steps.push_back(std::move(step));
    first = last;
  }
  if (steps.empty()) reject("the trace has no synchronised pass");
  return steps;
}

}  // namespace gradsync::detail
