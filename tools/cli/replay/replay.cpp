#include "tools/cli/replay/replay.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/progress.hpp"
#include "tools/cli/common/report_text.hpp"
#include "tools/cli/replay/checker.hpp"
#include "tools/cli/replay/dump.hpp"
#include "tools/cli/replay/player.hpp"
#include "tools/cli/replay/summary.hpp"
#include "tools/cli/replay/timeline_files.hpp"
#include "tools/cli/replay/weight_set.hpp"

namespace gradsync::cli {
namespace {

bool records_timings(const ReplayOptions& options, const Trace& trace) {
  return !options.json || options.wants_timeline() || std::ranges::any_of(trace.parameters, &Parameter::sparse_rows);
}

CommHook averaging_hook(bool deterministic) {
  return {"mean", [deterministic](const GradBucket& bucket, const ProcessGroup& group) {
            group.allreduce(bucket.buffers, {.op = ReduceOp::mean, .deterministic = deterministic}).wait();
          }};
}

ReducerOptions reducer_options(const ReplayOptions& options, const Trace& trace) {
  ReducerOptions chosen{.storage = options.storage,
                        .find_unused_parameters = trace.find_unused_parameters,
                        .deterministic = options.deterministic,
                        .record_timings = records_timings(options, trace),
                        .step_agreement = trace.step_agreement,
                        .sharded = options.sharded,
                        .wire_dtype = options.wire_dtype,
                        .plan_file = options.buckets.plan,
                        .shard_rule = options.shard_rule};
  if (options.comm_hook) chosen.comm_hook = averaging_hook(options.deterministic);
  options.buckets.apply_to(chosen);
  return chosen;
}

class Replay {
 public:
  Replay(const ReplayOptions& options, const Trace& trace, const ProcessGroup& group)
      : options_(options),
        trace_(trace),
        group_(group),
        schedule_(trace, group.size()),
        summary_{.backend = group.backend(),
                 .ranks = group.size(),
                 .exact = (options.deterministic || group.always_deterministic()) &&
                          !(options.comm_hook && trace.step_agreement),
                 .warmup_steps = options.steps ? options.warmup : 0,
                 .timed_steps = options.steps.value_or(schedule_.reductions_per_cycle())},
        memory_(group.device()),
        stream_(group.device(), memory_.stream()),
        gather_buffer_(group.allocate(static_cast<std::size_t>(group.size()) * sizeof(Measured))),
        checker_(trace, schedule_, memory_, options, group.rank(), summary_.exact),
        gradients_(memory_, trace.parameters, options.storage),
        reducer_(group, gradients_.declare(trace.parameters), reducer_options(options, trace)) {
    gradients_.attach(reducer_);
    if (options.sharded) weights_.emplace(memory_, trace.parameters);
    for (ParameterId id = 0; id < trace.parameters.size(); ++id)
      summary_.narrowed |= checker_.narrower_wire(id).has_value();
  }

  Summary run() {
    const std::size_t steps = summary_.warmup_steps + summary_.timed_steps;
    const Progress progress(group_.rank() == 0);
    for (std::size_t reduction = 0; reduction < steps; ++reduction) {
      progress.show(fmt::format("step {} of {}, {} wrong so far", reduction + 1, steps, summary_.wrong));
      play_window(reduction);
    }
    // Without --steps, also play the accumulation passes that follow the last synchronised one.
    for (const ScheduledPass& scheduled :
         options_.steps ? std::vector<ScheduledPass>() : schedule_.trailing_passes(group_.rank()))
      play_pass(scheduled);
    reducer_.cancel();
    if (trace_.step_agreement && reducer_.join())
      throw std::runtime_error("a rank is reported to have data left, but the trace is over");

    summary_.step_ms = median(step_ms_);
    summary_.exposed_ms = median(exposed_ms_);
    summary_.iteration_ms = median(iteration_ms_);
    summary_.plan = reducer_.plan();
    return summary_;
  }

  /// Gathers all ranks' timelines. This is a collective call.
  [[nodiscard]] std::vector<MeasuredStep> measured_steps() const { return log_.gather(group_, memory_); }

 private:
  struct Measured {
    double step_ms = 0;
    double exposed_ms = 0;
    double iteration_ms = 0;
    Checker::Outcome outcome{};
  };

  PlayedPass play_pass(const ScheduledPass& scheduled) {
    Addends addends(trace_.parameters.size());
    collect_addends(*scheduled.pass, scheduled.step_number, group_.rank(), addends);
    gradients_.write(addends, options_.compute != Compute::none);
    // Writing and checking values takes each rank a different time, which must not count towards the step.
    if (scheduled.pass->sync) group_.barrier();
    // Ranks may accumulate over different numbers of passes, so the weights are gathered in the one that all have.
    const PlayedPass played = play(scheduled, trace_.step_agreement, reducer_, gradients_,
                                   scheduled.pass->sync ? weights() : nullptr, options_);
    window_ms_ += played.forward_ms + played.step_ms;
    return played;
  }

  [[nodiscard]] const std::vector<Buffer>* weights() const { return weights_ ? &weights_->buffers() : nullptr; }

  Checker::Outcome check(const Step& step, std::size_t reduction) {
    Checker::Outcome outcome = checker_.check(reducer_, step, reduction);
    if (const std::uint64_t wrong = weights_ ? weights_->count_wrong() : 0; wrong > 0) {
      print_diagnostic(fmt::format("rank {}: {} wrong after the allgather", group_.rank(), counted(wrong, "weight")));
      outcome.wrong += wrong;
    }
    return outcome;
  }

  PlayedPass play_or_join(const std::vector<ScheduledPass>& window) {
    if (window.empty()) {
      group_.barrier();
      return join(reducer_, weights(), options_);
    }
    for (const ScheduledPass& scheduled : std::span(window).first(window.size() - 1)) play_pass(scheduled);
    return play_pass(window.back());
  }

  void play_window(std::size_t reduction) {
    const std::vector<ScheduledPass> window = schedule_.window(reduction, group_.rank());
    Plan plan = options_.wants_timeline() ? reducer_.plan() : Plan();
    if (weights_) weights_->update(reducer_);
    window_ms_ = 0;
    const auto [step, step_ms, exposed_ms, began, forward_ms] = play_or_join(window);
    // A rank that has finished must not start checking, which would slow down ranks that are still being timed.
    group_.barrier();

    gradients_.end_window();
    const auto step_number = window.empty() ? static_cast<std::uint64_t>(step.number()) : window.back().step_number;
    tally(gather({step_ms, exposed_ms, window_ms_, check(step, reduction)}), reduction, step_number);
    summary_.skipped_steps += step.reduced() ? 0 : 1;
    summary_.collectives = step.collectives();
    if (records_timings(options_, trace_)) {
      StepStatistics statistics = step.statistics();
      summary_.timings = std::move(statistics.buckets);
      summary_.sparse_bytes = statistics.sparse_bytes;
    }
    if (options_.wants_timeline()) log_.record(step_number, std::move(plan), began, step.statistics());
    if (options_.dump.empty() || window.empty() || !step.reduced()) return;
    dump(std::filesystem::path(options_.dump) / fmt::format("step-{}.rank-{}.safetensors", step_number, group_.rank()),
         trace_.parameters, step, memory_);
  }

  [[nodiscard]] std::vector<Measured> gather(const Measured& own) const {
    std::vector<Measured> all(static_cast<std::size_t>(group_.size()));
    const Buffer whole = gather_buffer_.as(DType::u8);
    const Buffer mine{static_cast<Measured*>(whole.data) + group_.rank(), sizeof(own), DType::u8, whole.device};
    memory_.copy(mine.data, &own, sizeof(own));
    group_.allgather(mine, whole).synchronize();
    memory_.copy(all.data(), whole.data, whole.count);
    memory_.wait();
    return all;
  }

  void tally(const std::vector<Measured>& all, std::size_t reduction, std::uint64_t step_number) {
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      summary_.checked += all[rank].outcome.checked;
      summary_.wrong += all[rank].outcome.wrong;
      if (all[rank].outcome.checksum == all[0].outcome.checksum) continue;
      // The checksum does not say how many elements differ, so count one.
      ++summary_.wrong;
      if (group_.rank() == 0)
        print_diagnostic(
            fmt::format("step {}: the result on rank {} is not bitwise equal to rank 0's", step_number, rank));
    }
    if (reduction < summary_.warmup_steps) return;
    const Measured& slowest = *std::ranges::max_element(all, {}, &Measured::step_ms);
    step_ms_.push_back(slowest.step_ms);
    exposed_ms_.push_back(slowest.exposed_ms);
    iteration_ms_.push_back(std::ranges::max(all, {}, &Measured::iteration_ms).iteration_ms);
  }

  const ReplayOptions& options_;
  const Trace& trace_;
  const ProcessGroup& group_;
  Schedule schedule_;
  Summary summary_;
  Memory memory_;
  StreamGuard stream_;
  Allocation gather_buffer_;
  Checker checker_;
  GradientSet gradients_;
  std::optional<WeightSet> weights_;
  Reducer reducer_;
  StepLog log_;
  std::vector<double> step_ms_;
  std::vector<double> exposed_ms_;
  std::vector<double> iteration_ms_;
  /// The time of the window's passes so far, without the untimed work between them.
  double window_ms_ = 0;
};

void check_replay_resources(const ReplayOptions& options, const Trace& trace, int host_ranks) {
  if (!options.buckets.plan.empty()) read_plan(options.buckets.plan, trace.parameters);
  double needed = 0;
  for (const Parameter& parameter : trace.parameters) {
    // A rank keeps a sparse gradient as given and coalesced, and room for at least two ranks' rows twice.
    needed += static_cast<double>(gradient_bytes(parameter)) * (parameter.sparse_rows > 0 ? 7 : 1);
    if (!options.dump.empty() && parameter.name == "__metadata__") {
      throw BadInput(options.traces[0] +
                     ":1: safetensors reserves the name \"__metadata__\", so --dump cannot be used");
    }
  }
  needed *= (options.storage == Storage::staged ? 2 : 1) + (options.sharded ? 1 : 0);
  for (const TracePass& pass : trace.passes)
    needed += static_cast<double>(sizeof(pass) + (pass.ready.size() * sizeof(TraceFiring)));
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    // The arena of a Reducer is shared memory, which does not count as data.
    const double own = options.storage == Storage::views && resource == RLIMIT_DATA ? 0 : needed;
    if (rlimit limit{};
        host_ranks > 0 && getrlimit(resource, &limit) == 0 && own > static_cast<double>(limit.rlim_cur)) {
      throw BadInput(fmt::format("{}:1: each rank needs {} of memory, but ulimit allows {}", options.traces[0],
                                 format_bytes(own), format_bytes(static_cast<double>(limit.rlim_cur))));
    }
  }
  needed *= host_ranks;
  if (const double present = host_memory_bytes(); needed > present) {
    throw BadInput(fmt::format("{}:1: {} ranks need {} for the gradients and the trace, but there is {} of memory",
                               options.traces[0], host_ranks, format_bytes(needed), format_bytes(present)));
  }
  for (const auto& [flag, folder] : {std::pair{"--dump", options.dump}, {"--flight-records", options.flight_records}}) {
    std::error_code error;
    if (!folder.empty()) std::filesystem::create_directories(folder, error);
    if (error) throw BadInput(fmt::format("{}: cannot make the folder {}: {}", flag, folder, error.message()));
  }
}

bool replay(const ReplayOptions& options, const Trace& trace, const ProcessGroup& group) {
  if (group.rank() == 0) {
    for (const std::string& warning : trace.warnings) print_diagnostic("warning: " + warning);
    if (!options.json) print_heading(options, trace, group);
  }
  // Declared outside the lambda, so that an error aborts the group before ~Reducer waits for the other ranks.
  std::optional<Replay> replay;
  return abort_group_on_error(group, [&] {
    std::optional<TimelineFiles> timeline_files;
    if (group.rank() == 0) timeline_files.emplace(options, trace);
    const Summary summary = replay.emplace(options, trace, group).run();
    if (group.rank() == 0) options.json ? print_json(summary, trace) : print_table(summary);
    const std::vector<MeasuredStep> steps =
        options.wants_timeline() ? replay->measured_steps() : std::vector<MeasuredStep>();
    if (timeline_files) timeline_files->write(steps, group.backend());
    if (!options.flight_records.empty()) group.write_flight_record(options.flight_records);
    return summary.wrong == 0;
  });
}

}  // namespace

RankProgram replay_program(const ReplayOptions& options, std::shared_ptr<const Trace> trace) {
  return {[&options, trace](int host_ranks) { check_replay_resources(options, *trace, host_ranks); },
          [&options, trace = std::move(trace)](const ProcessGroup& group) { return replay(options, *trace, group); }};
}

}  // namespace gradsync::cli
