#include "tools/cli/tuning/findings.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

/// The pass's parameters, in the order of their last hooks.
std::vector<ParameterId> order_of(const TracePass& pass, std::size_t parameter_count) {
  std::vector<bool> seen(parameter_count);
  std::vector<ParameterId> order;
  for (std::size_t i = pass.ready.size(); i-- > 0;) {
    const ParameterId id = pass.ready[i].parameter;
    if (!seen[id]) order.push_back(id);
    seen[id] = true;
  }
  std::ranges::reverse(order);
  return order;
}

/// Whether the parameters that both passes have come in one order.
bool same_order(const TracePass& a, const TracePass& b, std::size_t parameter_count) {
  std::vector<std::size_t> position(parameter_count);
  std::size_t reached = 0;
  for (const ParameterId id : order_of(a, parameter_count)) position[id] = ++reached;
  reached = 0;
  return std::ranges::all_of(order_of(b, parameter_count), [&](ParameterId id) {
    return position[id] == 0 || std::exchange(reached, position[id]) < position[id];
  });
}

void find_unused(const Trace& trace, Findings& findings) {
  // A parameter counts as used in a step if any pass of that step's gradient accumulation produced its gradient.
  std::map<std::optional<int>, std::vector<ParameterId>> open;
  std::vector<std::size_t> uses(trace.parameters.size());
  std::size_t windows = 0;
  for (const TracePass& pass : trace.passes) {
    std::vector<ParameterId>& used = open[pass.rank];
    for (const TraceFiring& firing : pass.ready) used.push_back(firing.parameter);
    if (!pass.sync) continue;
    if (!trace.step_agreement || (!pass.abandon && pass.weight > 0)) {
      std::ranges::sort(used);
      used.erase(std::ranges::unique(used).begin(), used.end());
      for (const ParameterId id : used) ++uses[id];
      ++windows;
    }
    used.clear();
  }
  for (ParameterId id = 0; id < uses.size(); ++id) {
    if (uses[id] < windows) (uses[id] == 0 ? findings.never_used : findings.sometimes_unused).push_back(id);
  }
}

}  // namespace

std::size_t recorded_ranks(const Trace& trace) {
  int highest = 0;
  for (const TracePass& pass : trace.passes) highest = std::max(highest, pass.rank.value_or(0));
  return static_cast<std::size_t>(highest) + 1;
}

Findings examine(const Trace& trace) {
  Findings findings;
  findings.recorded_ranks = recorded_ranks(trace);
  for (const Parameter& parameter : trace.parameters) {
    ++findings.by_dtype[parameter.dtype].parameters;
    findings.by_dtype[parameter.dtype].size_bytes += gradient_bytes(parameter);
  }
  find_unused(trace, findings);

  std::map<std::int64_t, std::vector<const TracePass*>> steps;
  std::map<std::optional<int>, const TracePass*> firsts;
  std::vector<double> forward_us;
  std::vector<double> backward_us;
  for (const TracePass& pass : trace.passes) {
    findings.accumulating_passes += pass.sync ? 0 : 1;
    if (!pass.sync) continue;
    steps[pass.step].push_back(&pass);
    forward_us.push_back(pass.forward_us);
    backward_us.push_back(pass.backward_us);
    const TracePass& first = *firsts.try_emplace(pass.rank, &pass).first->second;
    findings.reordered_across_steps += same_order(first, pass, trace.parameters.size()) ? 0 : 1;
    findings.reordered_across_ranks += same_order(*steps[pass.step][0], pass, trace.parameters.size()) ? 0 : 1;
  }
  findings.steps = steps.size();
  findings.passes = backward_us.size();
  if (steps.empty()) return findings;
  findings.forward_us = median(forward_us);
  findings.backward_us = median(backward_us);

  std::map<int, std::vector<double>> delays_by_rank_us;
  const auto length_us = [](const TracePass* pass) { return pass->forward_us + pass->backward_us; };
  for (auto& [number, passes] : steps) {
    std::ranges::sort(passes, {}, length_us);
    const double by_us = length_us(passes.back()) - length_us(passes[(passes.size() - 1) / 2]);
    if (const std::optional<int> rank = passes.back()->rank; rank && by_us > 0)
      delays_by_rank_us[*rank].push_back(by_us);
  }
  for (const auto& [rank, delays_us] : delays_by_rank_us) {
    if (2 * delays_us.size() > steps.size()) findings.straggler = {rank, delays_us.size(), median(delays_us)};
  }
  return findings;
}

}  // namespace gradsync::cli
