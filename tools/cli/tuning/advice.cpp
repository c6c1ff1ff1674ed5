#include "tools/cli/tuning/advice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

using Advice = std::vector<std::string>;

std::string abbreviated_names(const Trace& trace, const std::vector<ParameterId>& ids) {
  return fmt::format("{:?}{}", trace.parameters[ids[0]].name,
                     ids.size() > 1 ? fmt::format(" (and {} more)", ids.size() - 1) : "");
}

void advise_on_unused(const Trace& trace, const Findings& findings, Advice& advice) {
  const bool any = !findings.never_used.empty() || !findings.sometimes_unused.empty();
  if (trace.find_unused_parameters && !any) {
    advice.emplace_back(
        "find_unused_parameters is on, but nothing is ever unused in this trace. If that holds for the whole run, turn "
        "it off: it costs a collective in every step, and rules out CUDA graphs.");
  }
  if (!trace.find_unused_parameters && any) {
    advice.emplace_back(
        "Some steps leave gradients out, but find_unused_parameters is off, so those steps fail. Turn it on.");
  }
  if (!findings.never_used.empty()) {
    advice.push_back(
        fmt::format("{} never gets a gradient. Freeze it or leave it out: it is sent as zeros, and its bucket and all "
                    "later ones wait for the end of backward.",
                    abbreviated_names(trace, findings.never_used)));
  }
  if (!findings.sometimes_unused.empty()) {
    advice.push_back(
        fmt::format("{} is unused in some passes. Its bucket and all later ones then wait for the end of backward, "
                    "unless mark_unused is called as soon as that is known.",
                    abbreviated_names(trace, findings.sometimes_unused)));
  }
}

/// Advises on the buckets that cannot overlap with backward: those launched together with the last bucket, or in the
/// final 1% of backward.
void advise_on_the_tail(const Trace& trace, const Plan& plan, const StepStatistics& pass, Advice& advice) {
  std::vector<ParameterId> tail;
  std::size_t tail_bytes = 0;
  for (std::size_t index = 0; index < pass.buckets.size(); ++index) {
    if (pass.buckets[index].launched_us < std::min(pass.buckets.back().launched_us, 0.99 * pass.backward_us)) continue;
    tail.insert(tail.end(), plan.buckets[index].parameters.begin(), plan.buckets[index].parameters.end());
    tail_bytes += pass.buckets[index].size_bytes;
  }
  const auto size_of_one = [&](ParameterId id) {
    return trace.parameters[id].sparse_rows > 0 ? 0 : gradient_bytes(trace.parameters[id]);
  };
  const auto describe = [&](std::size_t size_bytes) {
    return fmt::format("{}, {:.0f}% of all bytes", format_bytes(static_cast<double>(size_bytes)),
                       100.0 * static_cast<double>(size_bytes) / static_cast<double>(pass.gradient_bytes));
  };
  const auto matters = [&](std::size_t size_bytes) {
    return size_bytes >= std::size_t{1} << 20 && 10 * size_bytes >= pass.gradient_bytes;
  };

  // Check whether one of the last three gradients makes up much of those buckets.
  const TracePass& first = *std::ranges::find_if(trace.passes, &TracePass::sync);
  const std::size_t last_few = std::min<std::size_t>(first.ready.size(), 3);
  std::erase_if(tail, [&](ParameterId id) {
    return std::ranges::count(std::span(first.ready).last(last_few), id, &TraceFiring::parameter) == 0;
  });
  const auto large = std::ranges::max_element(tail, {}, size_of_one);
  if (large != tail.end() && matters(size_of_one(*large))) {
    const Parameter& parameter = trace.parameters[*large];
    advice.push_back(
        fmt::format("{:?} ({}) holds the last bucket back: it is ready only as backward ends, {}. No plan can hide it; "
                    "between hosts, a narrower wire type shortens it.",
                    parameter.name, describe(size_of_one(*large)),
                    parameter.hooks > 1 ? "because it is tied and must wait for its last use"
                                        : "as an input embedding is, tied to the output or not"));
    tail_bytes -= size_of_one(*large);
  }
  if (!matters(tail_bytes)) return;
  advice.push_back(fmt::format(
      "Gradients that are ready earlier ({}) are launched only as backward ends, because of the buckets that they "
      "are in. `gradsync tune` finds whether other buckets pay.",
      describe(tail_bytes)));
}

}  // namespace

Advice advise(const Trace& trace, const Findings& findings, const Plan& plan, const RankTimeline& timeline) {
  Advice advice;
  if (findings.backward_us == 0) {
    advice.emplace_back(
        "The trace has no times, so nothing can overlap. Import a Kineto profile, or record the run with "
        "GRADSYNC_TRACES.");
  } else if (timeline.statistics.backward_us > 0) {
    advise_on_the_tail(trace, plan, timeline.statistics, advice);
  }
  advise_on_unused(trace, findings, advice);
  if (const auto& straggler = findings.straggler;
      straggler && 20 * straggler->by_us > findings.forward_us + findings.backward_us) {
    advice.push_back(fmt::format(
        "Rank {} ends backward last in {} of {}, {:.2f} ms after the median rank, and all wait for it. Look at "
        "its data loading, its share of the work and its device.",
        straggler->rank, straggler->steps, counted(findings.steps, "step"), straggler->by_us / 1e3));
  }
  if (findings.reordered_across_steps + findings.reordered_across_ranks > 0) {
    advice.emplace_back(
        "The hooks do not always fire in one order. That is safe, but buckets are launched in the order of rank 0's "
        "first step, so a full one may wait. `gradsync tune` plans from all steps and ranks.");
  }
  return advice;
}

}  // namespace gradsync::cli
