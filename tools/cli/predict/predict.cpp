#include "tools/cli/predict/predict.hpp"

#include <fmt/format.h>

#include <map>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/output_file.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/html/page.hpp"
#include "tools/cli/tuning/advice.hpp"
#include "tools/cli/tuning/figures.hpp"
#include "tools/cli/tuning/wire_verdict.hpp"

namespace gradsync::cli {
namespace {

/// Prints a line for each wire type and verdict, with the numbers of ranks at which that holds.
void print_wire_verdicts(const Trace& trace, const Cluster& cluster, const std::vector<int>& rank_counts) {
  std::map<std::pair<std::string, std::string>, std::vector<int>> ranks_by_objection;
  for (const int ranks : rank_counts) {
    for (const auto& [wire, saving, objection] : judge_wires(trace, cluster, ranks)) {
      ranks_by_objection[{wire, objection}].push_back(ranks);
    }
  }
  for (const auto& [verdict, ranks] : ranks_by_objection) {
    const auto& [wire, objection] = verdict;
    fmt::print("The wire type {} would {}pay at {} ranks{}.\n", wire, objection.empty() ? "" : "not ",
               fmt::join(ranks, ", "), objection.empty() ? "" : ": " + objection);
  }
}

void print_table(const std::vector<Forecast>& forecasts, bool sharded) {
  std::vector<std::vector<std::string>> rows{
      {"ranks", "hosts", "step ms", "exposed ms", "communication ms", "allgather ms", "efficiency"}};
  for (const Forecast& one : forecasts) {
    const std::string efficiency_range = one.is_measured() ? "" : fmt::format(" ({})", kEfficiencyPercent.range(one));
    rows.push_back({std::to_string(one.ranks), std::to_string(one.hosts), kStepMs.with_range(one),
                    kExposedMs.likely(one), kCommunicationMs.with_range(one), kGatherMs.likely(one),
                    kEfficiencyPercent.likely(one) + "%" + efficiency_range});
  }
  constexpr std::size_t kGatherColumn = 5;
  for (const auto& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::size_t width =
          std::ranges::max(rows, {}, [&](const auto& other) { return other[column].size(); })[column].size();
      if (sharded || column != kGatherColumn) fmt::print("{:>{}}", row[column], width + 2);
    }
    fmt::print("\n");
  }
}

}  // namespace

void run_predict(const TuningOptions& options, const Trace& trace) {
  std::vector<std::string> files = options.inputs();
  const OutputFile report("--report", options.report, files);
  files.push_back(options.report);
  const OutputFile saved_costs("--save-model", options.saved_costs, files);
  const Cluster cluster(options, trace);
  const std::vector<int> rank_counts = cluster.rank_counts(doubling_ranks());
  const std::vector<Forecast> forecasts = cluster.forecasts(rank_counts);
  const Findings findings = examine(trace);
  if (findings.backward_us == 0)
    print_diagnostic("warning: the trace has no times, so all communication counts as exposed");

  // What is only assumed is saved only if nothing at all is known, since a model needs a link.
  CostModel used = cluster.known();
  for (const int ranks : used.within_host || used.between_hosts ? std::vector<int>() : rank_counts) {
    const CostModel costs = cluster.costs(ranks);
    if (costs.within_host) used.within_host = costs.within_host;
    if (costs.between_hosts) used.between_hosts = costs.between_hosts;
  }
  saved_costs.write(format_cost_model(used));
  if (report.wanted()) {
    const Forecast shown = cluster.forecast(cluster.rank_counts({64}).back());
    report.write(predicted_page(title_of(trace, options.traces), trace, cluster, shown,
                                advise(trace, findings, shown.prediction.plan, shown.prediction.ranks[0])));
  }

  const std::string next_measurement = Cluster::next_measurement(forecasts);
  if (options.json) {
    Json rows = Json::array();
    for (const Forecast& forecast : forecasts) {
      const Prediction& prediction = forecast.prediction;
      const auto range_ms = [&](double Prediction::* field) {
        const auto [low_us, high_us] = forecast.range_of(field);
        return Json::array({low_us / 1e3, high_us / 1e3});
      };
      rows.push_back({{"ranks", forecast.ranks},
                      {"hosts", forecast.hosts},
                      {"measured", forecast.is_measured()},
                      {"step_ms", prediction.step_us / 1e3},
                      {"step_range_ms", range_ms(&Prediction::step_us)},
                      {"exposed_ms", prediction.exposed_us / 1e3},
                      {"exposed_range_ms", range_ms(&Prediction::exposed_us)},
                      {"communication_ms", prediction.communication_us / 1e3},
                      {"communication_range_ms", range_ms(&Prediction::communication_us)},
                      {"gather_ms", prediction.gather_us / 1e3},
                      {"efficiency", prediction.efficiency},
                      {"efficiency_range", forecast.range_of(&Prediction::efficiency)},
                      {"wire_types", wires_json(judge_wires(trace, cluster, forecast.ranks))}});
    }
    return print_report({{"prediction", true},
                         {"basis", cluster.basis(rank_counts)},
                         {"backward_ms", findings.backward_us * options.time_scale / 1e3},
                         {"rows", rows},
                         {"next_measurement", next_measurement.empty() ? Json() : Json(next_measurement)},
                         {"buckets", buckets_json(forecasts[0].prediction.plan, trace.parameters)}});
  }
  print_title(trace, options.traces);
  fmt::print("This is a prediction, from the trace's times and these allreduce costs: {}.\n\n",
             cluster.basis(rank_counts));
  print_table(forecasts, options.sharded);
  fmt::print("\nA step is backward and the communication that it leaves exposed. Efficiency counts forward too.\n");
  if (!next_measurement.empty()) fmt::print("{}\n", next_measurement);
  print_wire_verdicts(trace, cluster, rank_counts);
  flush_report();
}

}  // namespace gradsync::cli
