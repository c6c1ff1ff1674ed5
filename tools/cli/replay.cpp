#include "tools/cli/replay.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "tools/cli/checker.hpp"
#include "tools/cli/dump.hpp"
#include "tools/cli/player.hpp"
#include "tools/cli/report.hpp"
#include "tools/cli/status.hpp"

namespace gradsync::cli {
namespace {

ReducerOptions reducer_options(const ReplayOptions& options, const Trace& trace) {
  ReducerOptions chosen{.storage = options.storage,
                        .find_unused_parameters = trace.find_unused_parameters,
                        .deterministic = options.deterministic,
                        .record_timings = !options.json};
  chosen.bucket_bytes = options.bucket_bytes.value_or(chosen.bucket_bytes);
  chosen.first_bucket_bytes = std::min(chosen.first_bucket_bytes, chosen.bucket_bytes);
  return chosen;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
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
                 .exact = options.deterministic || group.always_deterministic(),
                 .warmup_steps = options.steps ? options.warmup : 0,
                 .timed_steps = options.steps.value_or(schedule_.synchronised_per_cycle())},
        memory_(group.device()),
        stream_(group.device(), memory_.stream()),
        mail_(group.allocate(static_cast<std::size_t>(group.size()) * sizeof(Measured))),
        checker_(trace, schedule_, memory_, group.rank(), summary_.exact),
        gradients_(memory_, trace.parameters, options.storage),
        reducer_(group, gradients_.declare(trace.parameters), reducer_options(options, trace)) {
    gradients_.attach(reducer_);
  }

  Summary run() {
    const std::size_t steps = summary_.warmup_steps + summary_.timed_steps;
    const Progress progress(group_.rank() == 0, steps);
    // Played once, a trace is played to its end, even if that only accumulates.
    for (std::size_t turn = 0; options_.steps ? reduced_ < steps : turn < schedule_.turns_per_cycle(); ++turn) {
      progress.show(reduced_, summary_.wrong);
      play_turn(turn);
    }
    summary_.step_ms = median(step_ms_);
    summary_.exposed_ms = median(exposed_ms_);
    summary_.plan = reducer_.plan();
    return summary_;
  }

 private:
  struct Measured {
    double step_ms = 0;
    double exposed_ms = 0;
    Checker::Outcome outcome{};
  };

  void play_turn(std::size_t turn) {
    const TracePass& pass = schedule_.pass(turn, group_.rank());
    const std::uint64_t step_number = schedule_.step_number(turn);
    Addends addends(trace_.parameters.size());
    collect_addends(pass, step_number, group_.rank(), addends);
    gradients_.write(addends, options_.compute != Compute::none);
    checker_.note(turn);

    // Writing and checking take each rank a different time, which is no part of the step.
    if (pass.sync) group_.barrier();
    const Played played = play(pass, reducer_, gradients_, options_);
    if (!pass.sync) return;
    // A rank that is done must not take a core, or memory bandwidth, from one that is still being timed.
    group_.barrier();

    gradients_.end_window();
    tally(gather({played.step_ms, played.exposed_ms, checker_.check(played.step, step_number)}), step_number);
    summary_.collectives = played.step.collectives();
    if (!options_.json) summary_.timings = played.step.timings();
    if (options_.dump.empty()) return;
    dump(std::filesystem::path(options_.dump) / fmt::format("step-{}.rank-{}.safetensors", step_number, group_.rank()),
         trace_.parameters, played.step, memory_);
  }

  [[nodiscard]] std::vector<Measured> gather(const Measured& own) const {
    std::vector<Measured> all(static_cast<std::size_t>(group_.size()));
    const Buffer whole = mail_.as(DType::u8);
    const Buffer mine{static_cast<Measured*>(whole.data) + group_.rank(), sizeof(own), DType::u8, whole.device};
    memory_.copy(mine.data, &own, sizeof(own));
    group_.allgather(mine, whole).synchronize();
    memory_.copy(all.data(), whole.data, whole.count);
    memory_.wait();
    return all;
  }

  void tally(const std::vector<Measured>& all, std::uint64_t step_number) {
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      summary_.wrong += all[rank].outcome.wrong;
      if (all[rank].outcome.checksum == all[0].outcome.checksum) continue;
      // How many elements differ is not known, only that some do.
      ++summary_.wrong;
      if (group_.rank() == 0) complain(fmt::format("step {}: rank {} holds other bits than rank 0", step_number, rank));
    }
    if (reduced_++ < summary_.warmup_steps) return;
    const Measured& slowest = *std::ranges::max_element(all, {}, &Measured::step_ms);
    step_ms_.push_back(slowest.step_ms);
    exposed_ms_.push_back(slowest.exposed_ms);
  }

  const ReplayOptions& options_;
  const Trace& trace_;
  const ProcessGroup& group_;
  Schedule schedule_;
  Summary summary_;
  Memory memory_;
  StreamGuard stream_;
  Allocation mail_;
  Checker checker_;
  GradientSet gradients_;
  Reducer reducer_;
  std::size_t reduced_ = 0;
  std::vector<double> step_ms_;
  std::vector<double> exposed_ms_;
};

}  // namespace

void check_resources(const ReplayOptions& options, const Trace& trace, int host_ranks) {
  if (trace.step_agreement) {
    throw BadInput(options.traces[0] + ":1: the trace needs step_agreement, which this gradsync does not have");
  }
  double needed = 0;
  for (const Parameter& parameter : trace.parameters) {
    needed += static_cast<double>(element_count(parameter) * size_of(parameter.dtype));
    if (!options.dump.empty() && parameter.name == "__metadata__") {
      throw BadInput(options.traces[0] +
                     ":1: safetensors reserves the name \"__metadata__\", so --dump cannot be used");
    }
  }
  needed *= host_ranks * (options.storage == Storage::staged ? 2 : 1);
  const double present = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * static_cast<double>(sysconf(_SC_PAGESIZE));
  if (needed > present) {
    throw BadInput(fmt::format("{}:1: the gradients of {} ranks take {}, but this machine has {} of memory",
                               options.traces[0], host_ranks, format_bytes(needed), format_bytes(present)));
  }
  std::error_code error;
  if (!options.dump.empty()) std::filesystem::create_directories(options.dump, error);
  if (error) throw BadInput(fmt::format("--dump: cannot make the folder {}: {}", options.dump, error.message()));
}

bool replay(const ReplayOptions& options, const Trace& trace, const ProcessGroup& group) {
  if (group.rank() == 0) {
    for (const std::string& warning : trace.warnings) complain("warning: " + warning);
    if (!options.json) print_heading(options, trace, group);
  }
  // Declared out here, so that a failure reaches the group before the Reducer starts to wait for other ranks.
  std::optional<Replay> replay;
  try {
    const Summary summary = replay.emplace(options, trace, group).run();
    if (group.rank() == 0) options.json ? print_json(summary, trace) : print_table(summary, trace);
    return summary.wrong == 0;
  } catch (const std::exception& error) {
    group.abort(error.what());
    throw;
  }
}

}  // namespace gradsync::cli
