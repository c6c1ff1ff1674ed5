#include "tools/cli/tune/tune.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/tuning/cluster.hpp"
#include "tools/cli/tuning/findings.hpp"

namespace gradsync::cli {
namespace {

/// The smallest gain that counts: the cost model's uncertainty in the exposed time, the jitter between steps, or a
/// thread's wake-up time, whichever is largest.
double noise_us(const CostModel& costs, const Prediction& baseline) {
  constexpr double kShareOfStep = 0.002;
  constexpr double kWakeUpUs = 20;
  double share = 0;
  for (const auto& link : {costs.within_host, costs.between_hosts}) share = std::max(share, link ? link->noise : 0);
  return std::max({share * baseline.exposed_us, kShareOfStep * baseline.step_us, kWakeUpUs});
}

/// The default world size: that at which the cost model was measured, or else that of the trace.
int likely_ranks(const Cluster& given, const Trace& trace) {
  const auto& [within, between] = given.known();
  if (between) return between->hosts > 1 ? between->ranks : 2 * given.scenario(2).ranks_per_host;
  return within && within->ranks > 2 ? within->ranks : std::max(2, static_cast<int>(recorded_ranks(trace)));
}

Json outcome_json(const Prediction& prediction) {
  return {{"step_ms", prediction.step_us / 1e3},
          {"exposed_ms", prediction.exposed_us / 1e3},
          {"buckets", prediction.plan.buckets.size()}};
}

}  // namespace

void run_tune(const TuningOptions& options, const Trace& trace) {
  std::vector<std::string> files = options.inputs();
  const OutputFile output("-o", options.output, files);
  files.push_back(options.output);
  const OutputFile saved_costs("--save-model", options.saved_costs, files);
  const Cluster given(options, trace);
  const int ranks = given.rank_counts({likely_ranks(given, trace)})[0];
  const bool measures = !given.known().within_host && !given.known().between_hosts;
  const Cluster cluster =
      measures ? Cluster(options, trace, measure_this_machine(std::min(ranks, given.scenario(ranks).ranks_per_host)))
               : given;

  const CostModel costs = cluster.costs(ranks);
  Scenario scenario = cluster.scenario(ranks);
  const Prediction baseline = predict(trace, costs, scenario);
  scenario.options.plan = fastest_plan(trace, costs, scenario);
  const Prediction fastest = predict(trace, costs, scenario);
  const double gain_us = baseline.step_us - fastest.step_us;
  const bool is_worthwhile = gain_us > noise_us(costs, baseline);
  const Plan& plan = is_worthwhile ? fastest.plan : baseline.plan;
  output.write(format_plan(plan, trace.parameters));
  saved_costs.write(format_cost_model(cluster.known()));

  if (options.json) {
    return print_report({{"prediction", true},
                         {"basis", cluster.basis({ranks})},
                         {"ranks", ranks},
                         {"default", outcome_json(baseline)},
                         {"tuned", outcome_json(fastest)},
                         {"noise_ms", noise_us(costs, baseline) / 1e3},
                         {"kept_default", !is_worthwhile},
                         {"buckets", buckets_json(plan, trace.parameters)}});
  }
  print_title(trace, options.traces);
  fmt::print("Predicted for {} ranks, from these allreduce costs: {}.\n\n{:<8} {:>8} {:>11} {:>11}\n", ranks,
             cluster.basis({ranks}), "plan", "buckets", "step ms", "exposed ms");
  for (const auto& [name, prediction] : {std::pair{"default", &baseline}, {"tuned", &fastest}}) {
    fmt::print("{:<8} {:>8} {:>11.2f} {:>11.2f}\n", name, prediction->plan.buckets.size(), prediction->step_us / 1e3,
               prediction->exposed_us / 1e3);
  }
  fmt::print("\nThe gain of {:.2f} ms is {} the noise of {:.2f} ms, so {} has the {} plan.\n", gain_us / 1e3,
             is_worthwhile ? "beyond" : "within", noise_us(costs, baseline) / 1e3, options.output,
             is_worthwhile ? "tuned" : "default");
  flush_report();
}

}  // namespace gradsync::cli
