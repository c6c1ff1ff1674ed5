#include "tools/cli/run.hpp"

#include <filesystem>

#include "tools/cli/launch.hpp"
#include "tools/cli/rank.hpp"
#include "tools/cli/replay.hpp"
#include "tools/cli/schedule.hpp"
#include "tools/cli/status.hpp"

namespace gradsync::cli {
namespace {

Trace read_files(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    std::error_code missing;
    if (std::filesystem::is_other(path, missing)) {
      throw BadInput(path + ": every rank reads the trace, so it must be a file and not a pipe or a device");
    }
  }
  Trace trace = read_trace(paths);
  if (trace.passes.empty()) throw BadInput(paths[0] + ":2: the trace has no pass, so there is nothing to reduce");
  return trace;
}

int run_replay(const ReplayOptions& options, const std::vector<std::string>& arguments) {
  Trace trace = read_files(options.traces);
  if (is_rank()) return run_as_rank(options, trace);

  // What is wrong with the input is said once, here, and not by every rank.
  const int ranks = options.ranks.value_or(2);
  const Schedule schedule(trace, ranks);
  const Backend backend = choose_backend(options.backend, ranks);
  check_resources(options, trace, backend == Backend::mpi ? ranks : 0);
  trace = {};  // each rank reads its own
  return launch_ranks(ranks, backend, arguments);
}

}  // namespace

int run(int argc, char** argv) {
  try {
    const auto parsed = parse_arguments(argc, argv);
    if (const int* status = std::get_if<int>(&parsed)) return *status;
    return run_replay(std::get<ReplayOptions>(parsed), {argv + 1, argv + argc});
  } catch (const std::exception& error) {
    complain(error.what());
    const bool bad_input = dynamic_cast<const BadInput*>(&error) != nullptr ||
                           dynamic_cast<const FileError*>(&error) != nullptr ||
                           dynamic_cast<const UsageError*>(&error) != nullptr;
    return bad_input ? kBadInput : kFailed;
  }
}

}  // namespace gradsync::cli
