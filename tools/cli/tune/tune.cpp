#include "tools/cli/tune/tune.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/tuning/cluster.hpp"
#include "tools/cli/tuning/figures.hpp"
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
  const auto& within = given.known().within_host;
  const auto& between = given.known().between_hosts;
  if (between) return between->hosts > 1 ? between->ranks : 2 * given.scenario(2).ranks_per_host;
  return within && within->ranks > 2 ? within->ranks : std::max(2, static_cast<int>(recorded_ranks(trace)));
}

constexpr std::array kOutlooks{&Forecast::prediction, &Forecast::best, &Forecast::worst};

/// Finds the fastest plan for the likely costs and for each end of their range. Returns the forecast of the one whose
/// worst loss against the others is the least.
Forecast tune_across_range(const Trace& trace, const Cluster& cluster, const Forecast& baseline) {
  std::vector<Forecast> candidates;
  Scenario scenario = cluster.scenario(baseline.ranks);
  for (const Outlook outlook : {Outlook::likely, Outlook::best, Outlook::worst}) {
    scenario.outlook = outlook;
    const Plan plan = fastest_plan(trace, cluster.costs(baseline.ranks, outlook), scenario);
    candidates.push_back(cluster.forecast(baseline.ranks, plan));
    if (baseline.is_measured()) break;
  }
  const auto regret = [&](const Forecast& candidate) {
    double worst = 0;
    for (const Forecast& other : candidates) {
      for (const auto outlook : kOutlooks)
        worst = std::max(worst, (candidate.*outlook).step_us / (other.*outlook).step_us);
    }
    return worst;
  };
  return std::ranges::min(candidates, {}, regret);
}

Json outcome_json(const Forecast& forecast) {
  const auto [low_us, high_us] = forecast.range_of(&Prediction::step_us);
  return {{"step_ms", forecast.prediction.step_us / 1e3},
          {"step_range_ms", Json::array({low_us / 1e3, high_us / 1e3})},
          {"exposed_ms", forecast.prediction.exposed_us / 1e3},
          {"buckets", forecast.prediction.plan.buckets.size()}};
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
  const Forecast baseline = cluster.forecast(ranks);
  const Forecast fastest = tune_across_range(trace, cluster, baseline);
  // The gain must hold wherever the costs lie, so the outlook with the least of it decides.
  const auto gain_us = [&](auto outlook) { return (baseline.*outlook).step_us - (fastest.*outlook).step_us; };
  const auto weakest = std::ranges::min(
      kOutlooks, {}, [&](auto outlook) { return gain_us(outlook) - noise_us(costs, baseline.*outlook); });
  const double noise_ms = noise_us(costs, baseline.*weakest) / 1e3;
  const bool is_worthwhile = gain_us(weakest) / 1e3 > noise_ms;
  const Plan& plan = (is_worthwhile ? fastest : baseline).prediction.plan;
  output.write(format_plan(plan, trace.parameters));
  saved_costs.write(format_cost_model(cluster.known()));

  if (options.json) {
    return print_report({{"prediction", true},
                         {"basis", cluster.basis({ranks})},
                         {"ranks", ranks},
                         {"default", outcome_json(baseline)},
                         {"tuned", outcome_json(fastest)},
                         {"least_gain_ms", gain_us(weakest) / 1e3},
                         {"noise_ms", noise_ms},
                         {"kept_default", !is_worthwhile},
                         {"buckets", buckets_json(plan, trace.parameters)}});
  }
  print_title(trace, options.traces);
  const int step_width = baseline.is_measured() ? 11 : 22;
  fmt::print("Predicted for {} ranks, from these allreduce costs: {}.\n\n{:<8} {:>8} {:>{}} {:>11}\n", ranks,
             cluster.basis({ranks}), "plan", "buckets", "step ms", step_width, "exposed ms");
  for (const auto& [name, forecast] : {std::pair{"default", &baseline}, {"tuned", &fastest}}) {
    fmt::print("{:<8} {:>8} {:>{}} {:>11}\n", name, forecast->prediction.plan.buckets.size(),
               kStepMs.with_range(*forecast), step_width, kExposedMs.likely(*forecast));
  }
  fmt::print("\nThe {} of {:.2f} ms is {} the noise of {:.2f} ms, so {} has the {} plan.\n",
             baseline.is_measured() ? "gain" : "least gain in that range", gain_us(weakest) / 1e3,
             is_worthwhile ? "beyond" : "within", noise_ms, options.output, is_worthwhile ? "tuned" : "default");
  if (!baseline.is_measured()) fmt::print("{}\n", Cluster::next_measurement({baseline}));
  flush_report();
}

}  // namespace gradsync::cli
