#include "tools/cli/predict/predict.hpp"

#include <fmt/format.h>

#include <map>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/output_file.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/html/page.hpp"
#include "tools/cli/tuning/advice.hpp"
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

  CostModel used = cluster.known();
  for (const int ranks : rank_counts) {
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

  if (options.json) {
    Json rows = Json::array();
    for (const auto& [ranks, hosts, prediction] : forecasts) {
      rows.push_back({{"ranks", ranks},
                      {"hosts", hosts},
                      {"step_ms", prediction.step_us / 1e3},
                      {"exposed_ms", prediction.exposed_us / 1e3},
                      {"communication_ms", prediction.communication_us / 1e3},
                      {"gather_ms", prediction.gather_us / 1e3},
                      {"efficiency", prediction.efficiency},
                      {"wire_types", wires_json(judge_wires(trace, cluster, ranks))}});
    }
    return print_report({{"prediction", true},
                         {"basis", cluster.basis(rank_counts)},
                         {"backward_ms", findings.backward_us * options.time_scale / 1e3},
                         {"rows", rows},
                         {"buckets", buckets_json(forecasts[0].prediction.plan, trace.parameters)}});
  }
  print_title(trace, options.traces);
  fmt::print("This is a prediction, from the trace's times and these allreduce costs: {}.\n\n",
             cluster.basis(rank_counts));
  const auto gather = [&](const auto& cell) { return options.sharded ? fmt::format(" {:>12}", cell) : ""; };
  fmt::print("{:>7} {:>6} {:>11} {:>11} {:>17}{} {:>11}\n", "ranks", "hosts", "step ms", "exposed ms",
             "communication ms", gather("allgather ms"), "efficiency");
  for (const auto& [ranks, hosts, prediction] : forecasts) {
    fmt::print("{:>7} {:>6} {:>11.2f} {:>11.2f} {:>17.2f}{} {:>10.1f}%\n", ranks, hosts, prediction.step_us / 1e3,
               prediction.exposed_us / 1e3, prediction.communication_us / 1e3,
               gather(fmt::format("{:.2f}", prediction.gather_us / 1e3)), 100 * prediction.efficiency);
  }
  fmt::print("\nA step is backward and the communication that it leaves exposed. Efficiency counts forward too.\n");
  print_wire_verdicts(trace, cluster, rank_counts);
  flush_report();
}

}  // namespace gradsync::cli
