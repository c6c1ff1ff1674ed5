#include "tools/cli/replay/timeline_files.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/report_json.hpp"
#include "tools/cli/html/page.hpp"
#include "tools/cli/tuning/advice.hpp"

namespace gradsync::cli {
namespace {

std::vector<std::string> files_beside(const ReplayOptions& options, const std::string& other_output) {
  std::vector<std::string> files = options.traces;
  files.insert(files.end(), {options.buckets.plan, other_output});
  return files;
}

/// Writes Chrome's trace event format, which Perfetto opens. Each rank is a process with two threads: track 0 shows
/// backward, and track 1 the buckets.
void write_events(const std::vector<MeasuredStep>& steps, const std::vector<Parameter>& parameters,
                  const OutputFile::Append& append) {
  const char* separator = "{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n";
  const auto add = [&](const Json& event) { append(std::exchange(separator, ",\n") + json_text(event)); };
  // Perfetto takes the id 0 for the system's idle task.
  const auto process = [](const RankTimeline& rank) { return rank.rank + 1; };
  const auto thread = [](const RankTimeline& rank, int track) { return (1 << 21) + (2 * rank.rank) + track; };
  const auto slice = [&](const RankTimeline& rank, int track, const std::string& name, double from_us, double to_us,
                         const Json& details) {
    // Round to nanoseconds and shorten slightly, because Perfetto drops slices that overlap by a rounding error.
    const auto rounded = [&](double at_us) { return std::round((rank.begin_us + at_us) * 1e3); };
    add({{"ph", "X"},
         {"name", name},
         {"pid", process(rank)},
         {"tid", thread(rank, track)},
         {"ts", rounded(from_us) / 1e3},
         {"dur", std::max(0.0, rounded(to_us) - rounded(from_us) - 2) / 1e3},
         {"args", details}});
  };
  for (const RankTimeline& rank : steps[0].ranks) {
    add({{"ph", "M"},
         {"name", "process_name"},
         {"pid", process(rank)},
         {"args", {{"name", fmt::format("rank {}", rank.rank)}}}});
    for (const int track : {0, 1}) {
      add({{"ph", "M"},
           {"name", "thread_name"},
           {"pid", process(rank)},
           {"tid", thread(rank, track)},
           {"args", {{"name", track == 0 ? "backward" : "buckets"}}}});
    }
  }
  for (const MeasuredStep& step : steps) {
    const Json buckets = buckets_json(step.plan, parameters);
    for (const RankTimeline& rank : step.ranks) {
      const StepStatistics& pass = rank.statistics;
      slice(rank, 0, "backward", 0, pass.backward_us, {{"step", step.number}});
      slice(rank, 0, "exposed", pass.backward_us, pass.backward_us + pass.exposed_us, {{"step", step.number}});
      for (std::size_t index = 0; index < pass.buckets.size(); ++index) {
        const BucketTiming& bucket = pass.buckets[index];
        slice(rank, 1, fmt::format("bucket {}", index), bucket.started_us, bucket.done_us,
              {{"step", step.number},
               {"bytes", bucket.size_bytes},
               {"waited_us", bucket.started_us - bucket.ready_us},
               {"parameters", buckets[index]["parameters"]}});
      }
    }
  }
  append("\n]}\n");
}

double length_us(const RankTimeline& rank) { return rank.statistics.backward_us + rank.statistics.exposed_us; }

const RankTimeline& slowest_rank(const MeasuredStep& step) {
  return *std::ranges::max_element(step.ranks, {}, length_us);
}

const MeasuredStep& median_step(const std::vector<MeasuredStep>& steps) {
  std::vector<std::reference_wrapper<const MeasuredStep>> sorted(steps.begin(), steps.end());
  std::ranges::stable_sort(sorted, {}, [](const MeasuredStep& step) { return length_us(slowest_rank(step)); });
  return sorted[(sorted.size() - 1) / 2];
}

/// A cost model from the step's own bandwidth. Each bucket's shortest time on any rank is used, because that rank
/// arrived last and did not wait for the others.
CostModel measured_costs(const MeasuredStep& step) {
  double size_bytes = 0;
  double time_us = 0;
  for (std::size_t index = 0; index < step.plan.buckets.size(); ++index) {
    const auto took_us = [&](const RankTimeline& rank) {
      return rank.statistics.buckets[index].done_us - rank.statistics.buckets[index].started_us;
    };
    time_us += took_us(*std::ranges::min_element(step.ranks, {}, took_us));
    size_bytes += static_cast<double>(step.ranks[0].statistics.buckets[index].size_bytes);
  }
  if (step.ranks.size() == 1 || size_bytes == 0 || time_us <= 0) return {};
  return {Link{.ranks = static_cast<int>(step.ranks.size()),
               .times = {{0, 0}, {size_bytes, time_us}},
               .source = fmt::format("the {:.2f} GB/s of this replay's buckets", size_bytes / time_us / 1e3)}};
}

}  // namespace

TimelineFiles::TimelineFiles(const ReplayOptions& options, const Trace& trace)
    : options_(options),
      trace_(trace),
      timeline_("--timeline", options.timeline, files_beside(options, options.report)),
      report_("--report", options.report, files_beside(options, options.timeline)) {}

void TimelineFiles::write(const std::vector<MeasuredStep>& steps, std::string_view backend) const {
  if (steps.empty()) return;
  timeline_.write([&](const OutputFile::Append& append) { write_events(steps, trace_.parameters, append); });
  if (report_.wanted()) write_report(median_step(steps), backend);
}

void TimelineFiles::write_report(const MeasuredStep& step, std::string_view backend) const {
  TuningOptions tuning;
  tuning.time_scale = options_.compute == Compute::none ? 0 : options_.time_scale;
  tuning.buckets = options_.buckets;
  const Cluster cluster(tuning, trace_, measured_costs(step));
  const RankTimeline& slowest = slowest_rank(step);
  const std::string caption =
      fmt::format("Measured on {} over {}: the median step took {:.2f} ms, of which {:.2f} ms were exposed.",
                  counted(step.ranks.size(), "rank"), title_of_backend(backend), length_us(slowest) / 1e3,
                  slowest.statistics.exposed_us / 1e3);
  // The advice uses the trace's recorded times, even if the replay scaled them.
  tuning.time_scale = 1;
  const Prediction recorded = Cluster(tuning, trace_).forecast(2).prediction;
  report_.write(render({title_of(trace_, options_.traces), caption, step.plan, step.ranks,
                        advise(trace_, examine(trace_), recorded.plan, recorded.ranks[0])},
                       trace_, cluster));
}

}  // namespace gradsync::cli
