#include "tools/cli/dispatch.hpp"

#include <algorithm>
#include <filesystem>
#include <variant>

#include "tools/cli/bench/bench.hpp"
#include "tools/cli/bench/flags.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/local_launcher.hpp"
#include "tools/cli/common/memory.hpp"
#include "tools/cli/common/rank_setup.hpp"
#include "tools/cli/import/events.hpp"
#include "tools/cli/import/flags.hpp"
#include "tools/cli/inspect/flags.hpp"
#include "tools/cli/inspect/inspect.hpp"
#include "tools/cli/predict/flags.hpp"
#include "tools/cli/predict/predict.hpp"
#include "tools/cli/replay/flags.hpp"
#include "tools/cli/replay/replay.hpp"
#include "tools/cli/replay/schedule.hpp"
#include "tools/cli/replay/timeline_files.hpp"
#include "tools/cli/run/flags.hpp"
#include "tools/cli/tune/flags.hpp"
#include "tools/cli/tune/tune.hpp"

namespace gradsync::cli {
namespace {

std::string version() {
  return fmt::format("gradsync {} (MPI: {}, CUDA: {}, NCCL: {}, UCX: {})", GRADSYNC_VERSION,
                     GRADSYNC_HAS_MPI ? "yes" : "no", GRADSYNC_HAS_CUDA ? "yes" : "no",
                     GRADSYNC_HAS_NCCL ? "yes" : "no", GRADSYNC_HAS_UCX ? "yes" : "no");
}

/// A command's options, or an exit status if `--help` or `--version` has been answered already.
using Command = std::variant<int, RunOptions, ReplayOptions, BenchOptions, ImportOptions, TuningOptions>;

/// Throws `BadInput` for bad usage.
Command parse_arguments(int argc, char** argv) {
  RunOptions job;
  ReplayOptions replay;
  BenchOptions bench;
  ImportOptions profiles;
  TuningOptions tuning;
  CLI::App app("Averages gradients across ranks while backward is still running.", "gradsync");
  app.get_formatter()->column_width(38);
  app.set_version_flag("--version", version());
  app.require_subcommand(0, 1);
  add_run(app, job);
  add_replay(app, replay);
  add_bench(app, bench);
  add_import(app, profiles);
  add_inspect(app, tuning);
  add_tune(app, tuning);
  add_predict(app, tuning);
  for (CLI::App* command : app.get_subcommands({})) command->set_version_flag("--version", version());
  try {
    app.parse(take_program(app, argc, argv, job), argv);
    if (app.got_subcommand("run")) return complete_run_options(job, *app.get_subcommand("run"));
    if (app.got_subcommand("replay")) return replay;
    if (app.got_subcommand("bench")) return complete_bench_options(bench, *app.get_subcommand("bench"));
    if (app.got_subcommand("import")) return profiles;
    if (!app.get_subcommands().empty()) return tuning;
    throw CLI::RequiredError("A command, such as `replay` or `bench`,");
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::string words;
    for (const CLI::App* at = &app; !at->get_subcommands().empty();) {
      at = at->get_subcommands().front();
      words += at->get_name() + " ";
    }
    throw BadInput(fmt::format("{}\nTry `gradsync {}--help`.", error.what(), words));
  }
}

/// `read_trace`, but if a file is a PyTorch profile the error says to import it first.
Trace read_trace_rejecting_profiles(const std::vector<std::string>& paths) {
  try {
    return read_trace(paths);
  } catch (const FileError&) {
    const auto profile = std::ranges::find_if(paths, begins_as_profile);
    if (profile == paths.end()) throw;
    throw BadInput(*profile + ": this is a PyTorch profile; make a trace of it with `gradsync import`");
  }
}

Trace read_trace_for_ranks(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    std::error_code missing;
    if (std::filesystem::is_other(path, missing)) {
      throw BadInput(path + ": every rank reads the trace, so it must be a file and not a pipe or a device");
    }
  }
  Trace trace = read_trace_rejecting_profiles(paths);
  if (trace.passes.empty()) throw BadInput(paths[0] + ":2: the trace has no pass, so there is nothing to reduce");
  return trace;
}

using RunRanks = std::function<int(const JobOptions&, RankProgram&)>;

int run_command(int status, const RunRanks& /*run_ranks*/) { return status; }

int run_command(const RunOptions& options, const RunRanks& /*run_ranks*/) { return run_job(options); }

int run_command(const ReplayOptions& options, const RunRanks& run_ranks) {
  auto trace = std::make_shared<const Trace>(read_trace_for_ranks(options.traces));
  if (!is_rank(options.ranks)) {
    const Schedule playable(*trace, options.ranks.value_or(2));
    const TimelineFiles writable(options, *trace);
  }
  RankProgram program = replay_program(options, std::move(trace));
  return run_ranks(options, program);
}

int run_command(const BenchOptions& options, const RunRanks& run_ranks) {
  RankProgram program = bench_program(
      options, std::make_shared<const Trace>(options.traces.empty() ? Trace() : read_trace_for_ranks(options.traces)));
  if (options.mode == BenchMode::kernels && gpu_count() == 0) {
    throw BadInput(GRADSYNC_HAS_NCCL ? "bench kernels needs a GPU, and none can be used"
                                     : "bench kernels needs a GPU, but this gradsync was built without NCCL");
  }
  return run_ranks(options, program);
}

int run_command(const ImportOptions& options, const RunRanks& /*run_ranks*/) {
  import_profiles(options);
  return kSuccess;
}

int run_command(const TuningOptions& options, const RunRanks& /*run_ranks*/) {
  const Trace trace = read_trace_rejecting_profiles(options.traces);
  for (const std::string& warning : trace.warnings) print_diagnostic("warning: " + warning);
  if (std::ranges::none_of(trace.passes, &TracePass::sync)) {
    throw BadInput(options.traces[0] + ":2: the trace has no synchronised pass, so there is nothing to reduce");
  }
  static constexpr std::array kCommands{run_inspect, run_tune, run_predict};
  kCommands.at(static_cast<std::size_t>(options.command))(options, trace);
  return kSuccess;
}

}  // namespace

int run(int argc, char** argv) {
  return run(argc, argv, [=](const JobOptions& options, RankProgram& program) {
    if (is_rank(options.ranks)) return run_as_rank(options, program);
    // Validate before launching, so that bad input is reported once and not by every rank.
    const int ranks = options.ranks.value_or(2);
    const Backend backend = choose_backend(options.backend, ranks);
    program.check_resources(backend == Backend::nccl ? 0 : ranks);
    program = {};  // each rank reads its own trace
    return launch_ranks(ranks, backend, {argv + 1, argv + argc});
  });
}

int run(int argc, char** argv, const RunRanks& run_ranks) {
  try {
    return std::visit([&](const auto& parsed) { return run_command(parsed, run_ranks); }, parse_arguments(argc, argv));
  } catch (const std::exception& error) {
    print_diagnostic(error.what());
    const bool bad_input = dynamic_cast<const BadInput*>(&error) != nullptr ||
                           dynamic_cast<const FileError*>(&error) != nullptr ||
                           dynamic_cast<const UsageError*>(&error) != nullptr;
    return bad_input ? kBadInput : kFailed;
  }
}

}  // namespace gradsync::cli
