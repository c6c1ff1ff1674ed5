#include "tools/cli/tune/tune.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/tuning/cluster.hpp"
#include "tools/cli/tuning/findings.hpp"

namespace gradsync::cli {
namespace {

/// The model's own uncertainty about what is exposed, or what one step differs from the next by, if that is more.
double noise_us(const CostModel& model, const Prediction& usual) {
  constexpr double kShareOfStep = 0.002;
  constexpr double kWakeUpUs = 20;
  double share = 0;
  for (const auto& link : {model.within_host, model.between_hosts}) share = std::max(share, link ? link->noise : 0);
  return std::max({share * usual.exposed_us, kShareOfStep * usual.step_us, kWakeUpUs});
}

/// Those that the model was measured on, or else those of the trace.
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

void run_tune(const PlanningOptions& options, const Trace& trace) {
  std::vector<std::string> files = options.inputs();
  const OutputFile output("-o", options.output, files);
  files.push_back(options.output);
  const OutputFile saved_model("--save-model", options.saved_model, files);
  const Cluster given(options, trace);
  const int ranks = given.rank_counts({likely_ranks(given, trace)})[0];
  const bool measures = !given.known().within_host && !given.known().between_hosts;
  const Cluster cluster =
      measures ? Cluster(options, trace, measure_this_machine(std::min(ranks, given.scenario(ranks).ranks_per_host)))
               : given;

  const CostModel model = cluster.model(ranks);
  Scenario scenario = cluster.scenario(ranks);
  const Prediction usual = predict(trace, model, scenario);
  scenario.options.plan = fastest_plan(trace, model, scenario);
  const Prediction fastest = predict(trace, model, scenario);
  const double gain_us = usual.step_us - fastest.step_us;
  const bool pays = gain_us > noise_us(model, usual);
  const Plan& plan = pays ? fastest.plan : usual.plan;
  output.write(format_plan(plan, trace.parameters));
  saved_model.write(format_cost_model(cluster.known()));

  if (options.json) {
    return print_report({{"prediction", true},
                         {"basis", cluster.basis({ranks})},
                         {"ranks", ranks},
                         {"default", outcome_json(usual)},
                         {"tuned", outcome_json(fastest)},
                         {"noise_ms", noise_us(model, usual) / 1e3},
                         {"kept_default", !pays},
                         {"buckets", buckets_json(plan, trace.parameters)}});
  }
  print_title(trace, options.traces);
  fmt::print("Predicted for {} ranks, from these allreduce costs: {}.\n\n{:<8} {:>8} {:>11} {:>11}\n", ranks,
             cluster.basis({ranks}), "plan", "buckets", "step ms", "exposed ms");
  for (const auto& [name, prediction] : {std::pair{"default", &usual}, {"tuned", &fastest}}) {
    fmt::print("{:<8} {:>8} {:>11.2f} {:>11.2f}\n", name, prediction->plan.buckets.size(), prediction->step_us / 1e3,
               prediction->exposed_us / 1e3);
  }
  fmt::print("\nThe gain of {:.2f} ms is {} the noise of {:.2f} ms, so {} has the {} plan.\n", gain_us / 1e3,
             pays ? "beyond" : "within", noise_us(model, usual) / 1e3, options.output, pays ? "tuned" : "default");
  flush_report();
}

}  // namespace gradsync::cli
