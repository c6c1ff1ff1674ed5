// Predicting a trace's steps, and choosing its buckets, from a model of what communication costs. None of it needs a
// group or another rank. docs/tuning.md has the method and the file formats.
#pragma once

#include <cstddef>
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

/// What an allreduce takes among so many ranks.
struct Link {
  int ranks = 2;
  int hosts = 1;
  /// At least two, by ascending size. Times are interpolated between them, and go on at the last one's bandwidth.
  std::vector<AllreduceTime> times{};
  /// By what share of itself a time may be off.
  double noise = 0;
  /// Where the figures are from, for a reader.
  std::string source{};
  /// MPI sends 16-bit gradients as they are. NCCL reduce-scatters those that are summed in f32 as f32.
  bool over_mpi = false;
};

struct CostModel {
  std::optional<Link> within_host{};
  std::optional<Link> between_hosts{};
};

/// Two ranks whose allreduce takes `latency_us` plus its size over the bus bandwidth. Throws `UsageError`.
GRADSYNC_API Link link_of(double latency_us, double gigabytes_per_second);

/// Settles what a benchmark's output leaves open. Errors call these by the command's flags: `--model-ranks`,
/// `--model-hosts` and `--model-run`.
struct BenchmarkOptions {
  /// How many ranks and hosts a log of nccl-tests was measured on. The ranks must agree with its rows.
  std::optional<int> ranks{};
  std::optional<int> hosts{};
  /// Which of the file's allreduce runs to take, counting from 1.
  std::optional<int> run{};
};

/// From a model file, from what `gradsync bench --json` printed, or from the log or the JSON of nccl-tests'
/// `all_reduce_perf`. Throws `FileError`, also if the file has several readings and `options` do not choose one.
GRADSYNC_API CostModel read_cost_model(const std::string& path, const BenchmarkOptions& options = {});
/// The text of a model file.
GRADSYNC_API std::string format_cost_model(const CostModel& model);

struct Scenario {
  int ranks = 2;
  int ranks_per_host = 8;
  /// Multiplies the trace's times.
  double time_scale = 1;
  /// What counts is the buckets' limits, `plan`, `plan_file`, `overlap`, `deterministic`, `wire_dtype` and
  /// `sharded`.
  ReducerOptions options{};
};

/// One rank's part of a step.
struct RankTimeline {
  int rank = 0;
  /// When its backward begins, on a clock that all ranks share. The other times count from there.
  double begin_us = 0;
  StepStatistics statistics{};
};

/// The times are medians over the trace's synchronised steps, of which the first 100 count.
struct Prediction {
  /// As the Reducer would have it after its first step.
  Plan plan{};
  /// From `begin` until the gradients are reduced, on the slowest rank; and the part of that after its backward.
  double step_us = 0;
  double exposed_us = 0;
  /// Of all buckets together, hidden or not.
  double communication_us = 0;
  /// With `sharded`: the allgather of the parameters, which follows the step.
  double gather_us = 0;
  /// The share of an iteration, from forward to that allgather, that the average rank spends computing.
  double efficiency = 0;
  /// The median step, on the ranks that the trace tells apart.
  std::vector<RankTimeline> ranks{};
};

// These two throw `UsageError` for a trace with no synchronised pass, a model that lacks a link that is needed, or a
// scenario that makes no sense.

/// Plays the trace through the Reducer's own planner and launch rules, against the model.
GRADSYNC_API Prediction predict(const Trace& trace, const CostModel& model, const Scenario& scenario);

/// The buckets that end the step soonest, among those that take the gradients in the order in which they are ready on
/// the last rank in the average step. With several types it is not exact: each is planned by itself, and
/// the default plan is returned if that is faster.
GRADSYNC_API Plan fastest_plan(const Trace& trace, const CostModel& model, const Scenario& scenario);

/// For `ReducerOptions::plan`. Parameters are found by name, so their order may differ from the file's. Throws
/// `FileError`, which for another model's plan names the first parameter that differs.
GRADSYNC_API Plan read_plan(const std::string& path, const std::vector<Parameter>& parameters);
/// The text of a plan file. Throws `UsageError` if the plan is not one for these parameters, or two have one name.
GRADSYNC_API std::string format_plan(const Plan& plan, const std::vector<Parameter>& parameters);

}  // namespace gradsync
