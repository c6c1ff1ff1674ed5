// Predicts a trace's step time and tunes its buckets, from a model of what communication costs. None of this needs a
// group or another rank. docs/tuning.md has the method and the file formats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>

namespace gradsync {

struct AllreduceTime {
  double size_bytes = 0;
  double time_us = 0;
};

/// The time that an allreduce takes at each size, measured on `ranks` ranks spread over `hosts` hosts.
struct Link {
  int ranks = 2;
  int hosts = 1;
  /// At least two points, by ascending size. Times are interpolated, and extrapolated at the last point's bandwidth.
  std::vector<AllreduceTime> times{};
  double noise = 0;      ///< The fraction by which a time may be off.
  std::string source{};  ///< Tells a reader where the figures came from.
  /// Whether it was measured over MPI, which sends 16-bit gradients as they are. NCCL widens those it sums in f32.
  bool over_mpi = false;
};

/// The cost of communication within a host and between hosts.
struct CostModel {
  std::optional<Link> within_host{};
  std::optional<Link> between_hosts{};
  /// Further measurements of either link, in jobs of other sizes. Those with several hosts are of the link between
  /// hosts.
  std::vector<Link> other_sizes{};
};

/// Adds the measurements of `more` to `model`. Each link's largest job then comes first, and the rest are in
/// `other_sizes`. Throws `UsageError` if two are of the same size of job, or only one of a link's was over MPI.
GRADSYNC_API void merge_cost_models(CostModel& model, const CostModel& more);

/// At a size of job that has not been measured, the costs are known only to lie in a range. This picks a point of it.
enum class Outlook : std::uint8_t { likely, best, worst };

/// Returns a link of two ranks whose allreduce takes `latency_us` plus size / bus bandwidth. Throws `UsageError`.
GRADSYNC_API Link link_of(double latency_us, double gigabytes_per_second);

/// Supplies what a benchmark's output does not say. Error messages call these options by the command's flags:
/// `--model-ranks`, `--model-hosts` and `--model-run`.
struct BenchmarkOptions {
  std::optional<int> ranks{};  ///< The world size of a log of nccl-tests, which must agree with its rows.
  std::optional<int> hosts{};  ///< How many hosts it was measured on.
  std::optional<int> run{};    ///< Which of the file's allreduce runs to read, counting from 1.
};

/// Reads a cost model file, the output of `gradsync bench --json`, or the log or JSON of nccl-tests' `all_reduce_perf`.
/// Throws `FileError`, also if the file is ambiguous and `options` do not resolve that.
GRADSYNC_API CostModel read_cost_model(const std::string& path, const BenchmarkOptions& options = {});
/// Returns the text of a cost model file.
GRADSYNC_API std::string format_cost_model(const CostModel& model);

/// The job for which a step is predicted.
struct Scenario {
  int ranks = 2;
  int ranks_per_host = 8;
  double time_scale = 1;  ///< Multiplies the trace's times.
  /// Only the options for buckets, `plan`, `plan_file`, `overlap`, `deterministic`, `wire_dtype` and `sharded` matter.
  ReducerOptions options{};
  Outlook outlook = Outlook::likely;
};

/// One rank's part of a step.
struct RankTimeline {
  int rank = 0;
  /// When this rank's backward begins, on a clock that all ranks share. The other times count from there.
  double begin_us = 0;
  StepStatistics statistics{};
};

/// A predicted step. The times are medians over the trace's first 100 synchronised steps.
struct Prediction {
  Plan plan{};            ///< The plan that the Reducer would have after its first step.
  double step_us = 0;     ///< The time from `begin` until the gradients are reduced, on the slowest rank.
  double exposed_us = 0;  ///< The part of `step_us` that comes after backward.
  /// The time of all buckets together, whether backward hides it or not.
  double communication_us = 0;
  /// With `sharded`, the time of the parameters' allgather, which follows the step.
  double gather_us = 0;
  /// The fraction of an iteration, from forward to that allgather, that the average rank spends computing.
  double efficiency = 0;
  /// The median step on each rank that the trace tells apart.
  std::vector<RankTimeline> ranks{};
};

// `predict` and `fastest_plan` throw `UsageError` for a trace with no synchronised pass, a cost model that lacks a link
// that is needed, or an invalid scenario.

/// Predicts a step by playing the trace through the Reducer's own bucketing and launch rules.
GRADSYNC_API Prediction predict(const Trace& trace, const CostModel& model, const Scenario& scenario);

/// Returns the buckets that end the step soonest, with the gradients in the order in which they become ready on the
/// last rank in the average step. With several types, a search that would take more than about a second lets only
/// every few gradients end a bucket.
GRADSYNC_API Plan fastest_plan(const Trace& trace, const CostModel& model, const Scenario& scenario);

/// Reads a plan file for `ReducerOptions::plan`. Parameters are matched by name, so their order may differ from the
/// file's. Throws `FileError`, which for another model's plan names the first parameter that differs.
GRADSYNC_API Plan read_plan(const std::string& path, const std::vector<Parameter>& parameters);
/// Returns the text of a plan file. Throws `UsageError` if the plan does not fit the parameters, or two share a name.
GRADSYNC_API std::string format_plan(const Plan& plan, const std::vector<Parameter>& parameters);

}  // namespace gradsync
