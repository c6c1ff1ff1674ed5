#include "tools/cli/inspect/inspect.hpp"

#include <fmt/format.h>

#include "tools/cli/common/output_file.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/html/page.hpp"
#include "tools/cli/tuning/advice.hpp"
#include "tools/cli/tuning/wire_verdict.hpp"

namespace gradsync::cli {
namespace {

std::vector<std::string> names_of(const Trace& trace, const std::vector<ParameterId>& ids) {
  std::vector<std::string> names;
  names.reserve(ids.size());
  for (const ParameterId id : ids) names.push_back(trace.parameters[id].name);
  return names;
}

void print_findings_json(const Trace& trace, const Findings& findings, const Prediction& prediction,
                         const std::vector<WireVerdict>& wires, const std::vector<std::string>& advice) {
  Json dtypes = Json::object();
  for (const auto& [dtype, share] : findings.by_dtype) {
    dtypes[std::string(name_of(dtype))] = {{"parameters", share.parameters}, {"bytes", share.size_bytes}};
  }
  Json buckets = buckets_json(prediction.plan, trace.parameters);
  for (std::size_t index = 0; index < buckets.size(); ++index) {
    const BucketTiming& timing = prediction.ranks[0].statistics.buckets[index];
    buckets[index].update(
        {{"bytes", timing.size_bytes}, {"ready_ms", timing.ready_us / 1e3}, {"launched_ms", timing.launched_us / 1e3}});
  }
  Json straggler;
  if (const auto& rank = findings.straggler)
    straggler = {{"rank", rank->rank}, {"steps", rank->steps}, {"by_ms", rank->by_us / 1e3}};
  print_report({{"name", trace.name},
                {"parameters", trace.parameters.size()},
                {"gradient_bytes", gradient_bytes(trace.parameters)},
                {"dtypes", dtypes},
                {"steps", findings.steps},
                {"recorded_ranks", findings.recorded_ranks},
                {"accumulating_passes", findings.accumulating_passes},
                {"forward_ms", findings.forward_us / 1e3},
                {"backward_ms", findings.backward_us / 1e3},
                {"buckets", buckets},
                {"order",
                 {{"passes", findings.passes},
                  {"differs_across_steps", findings.reordered_across_steps},
                  {"differs_across_ranks", findings.reordered_across_ranks}}},
                {"never_used", names_of(trace, findings.never_used)},
                {"sometimes_unused", names_of(trace, findings.sometimes_unused)},
                {"late_rank", straggler},
                {"wire_types", wires_json(wires)},
                {"advice", advice}});
}

void print_plan(const Trace& trace, const Plan& plan, const RankTimeline& timeline) {
  fmt::print(
      "\nThe plan, in ms since backward began on rank {} in a typical step:\n{:>8} {:>11} {:>10} {:>10} {:>10}  {}\n",
      timeline.rank, "bucket", "size", "gradients", "ready", "launched", "closed by");
  for (std::size_t index = 0; index < plan.buckets.size(); ++index) {
    const BucketTiming& timing = timeline.statistics.buckets[index];
    const std::vector<ParameterId>& members = plan.buckets[index].parameters;
    fmt::print("{:>8} {:>11} {:>10} {:>10.2f} {:>10.2f}  {:?}\n", index,
               format_bytes(static_cast<double>(timing.size_bytes)), members.size(), timing.ready_us / 1e3,
               timing.launched_us / 1e3, trace.parameters[members.back()].name);
  }
}

void print_findings(const Findings& findings) {
  const auto stability = [&](std::size_t reordered, std::size_t compared, const char* what) {
    if (compared < 2) return fmt::format("only one {} to go by", what);
    return reordered == 0
               ? fmt::format("the same in every {}", what)
               : fmt::format("differs from the first {}'s in {} of {} passes", what, reordered, findings.passes);
  };
  fmt::print("\nhook order  {}; {}\n", stability(findings.reordered_across_steps, findings.steps, "step"),
             stability(findings.reordered_across_ranks, findings.recorded_ranks, "rank"));
  fmt::print("unused      {} always, {} sometimes\n", findings.never_used.size(), findings.sometimes_unused.size());
  if (const auto& straggler = findings.straggler) {
    fmt::print("late rank   {}, in {} of {}, by {:.2f} ms\n", straggler->rank, straggler->steps,
               counted(findings.steps, "step"), straggler->by_us / 1e3);
  } else if (findings.recorded_ranks > 1) {
    fmt::print("late rank   none is last in most steps\n");
  }
}

void print_wires(const std::vector<WireVerdict>& wires, const Forecast& shown) {
  const std::string job =
      fmt::format("{} ranks on {}", shown.ranks, counted(static_cast<std::uint64_t>(shown.hosts), "host"));
  for (const auto& [wire, saving, objection] : wires) {
    fmt::print("{:<12}{}\n", wire + " wire",
               objection.empty() ? fmt::format("would save {:.0f}% of the step with {}", 100 * saving, job)
                                 : fmt::format("would not pay with {}: {}", job, objection));
  }
}

}  // namespace

void run_inspect(const TuningOptions& options, const Trace& trace) {
  const OutputFile report("--report", options.report, options.inputs());
  const Cluster cluster(options, trace);
  Findings findings = examine(trace);
  const Forecast shown =
      cluster.forecast(cluster.rank_counts({std::max(2, static_cast<int>(findings.recorded_ranks))})[0]);
  const Prediction& prediction = shown.prediction;
  std::vector<std::string> advice = advise(trace, findings, prediction.plan, prediction.ranks[0]);
  const std::vector<WireVerdict> wires = judge_wires(trace, cluster, shown.ranks);
  if (const auto best = std::ranges::max_element(wires, {}, &WireVerdict::saving);
      best->objection.empty() && !options.wire_dtype) {
    advice.push_back(fmt::format("Sending holds the step up. The wire type {} would save {:.0f}% of it.", best->wire,
                                 100 * best->saving));
  }
  findings.forward_us *= options.time_scale;
  findings.backward_us *= options.time_scale;
  if (report.wanted()) report.write(predicted_page(title_of(trace, options.traces), trace, cluster, shown, advice));
  if (options.json) return print_findings_json(trace, findings, prediction, wires, advice);

  print_title(trace, options.traces);
  for (const auto& [dtype, share] : findings.by_dtype) {
    fmt::print("{:>6} {:>11} in {}\n", name_of(dtype), format_bytes(static_cast<double>(share.size_bytes)),
               counted(share.parameters, "parameter"));
  }
  fmt::print("{} of {}{}; forward takes {:.2f} ms and backward {:.2f} ms\n", counted(findings.steps, "step"),
             counted(findings.recorded_ranks, "recorded rank"),
             findings.accumulating_passes > 0
                 ? fmt::format(", and {} more that only accumulate", findings.accumulating_passes)
                 : "",
             findings.forward_us / 1e3, findings.backward_us / 1e3);
  print_plan(trace, prediction.plan, prediction.ranks[0]);
  print_findings(findings);
  print_wires(wires, shown);
  fmt::print("\n{}\n", advice.empty() ? "Nothing here needs changing." : "Advice:");
  for (const std::string& line : advice) fmt::print("- {}\n", line);
  flush_report();
}

}  // namespace gradsync::cli
