// The `gradsync` command on the simulated device. Ranks are processes, as in the real command. If GRADSYNC_SIM_THREADS
// is set, they are instead threads of this process, and use NCCL. If GRADSYNC_SIM_STATS=FILE is set, rank 0 writes its
// device's counts to FILE as JSON.
#include <nccl.h>

#include <cstdlib>
#include <fstream>
#include <future>
#include <vector>

#include <nlohmann/json.hpp>

#include <gradsync/nccl.hpp>

#include "tests/sim/hosts.hpp"
#include "tests/sim/sim.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/dispatch.hpp"

namespace gradsync::cli {
namespace {

int run_rank(const JobOptions& options, const RankProgram& program, const Store& store, int rank, int ranks) {
  try {
    const auto group = make_nccl_group(store, rank, ranks, {.device = rank, .timeout = options.timeout});
    return program.run(group) ? kSuccess : kFailed;
  } catch (const Error& error) {
    print_diagnostic(error.what());
    return kFailed;
  }
}

int run_as_threads(const JobOptions& options, const RankProgram& program) {
  program.check_resources(0);
  const Store store = memory_store();
  const int world_size = options.ranks.value_or(2);
  std::vector<std::future<int>> ranks(static_cast<std::size_t>(world_size));
  int rank = 0;
  for (auto& result : ranks) {
    result = std::async(std::launch::async,
                        [&, own = rank++] { return run_rank(options, program, store, own, world_size); });
  }
  int status = kSuccess;
  for (auto& result : ranks) status = std::max(status, result.get());
  return status;
}

bool write_stats(const char* path) {
  int version = 0;
  ncclGetVersion(&version);
  const sim::Counts counts = sim::counts(0);
  const nlohmann::ordered_json stats{{"nccl_version", version},
                                     {"communicators", counts.communicators},
                                     {"nccl_device_bytes", counts.peak_nccl_device_bytes},
                                     {"nccl_kernels", counts.nccl_launches},
                                     {"device_bytes", counts.peak_device_bytes},
                                     {"own_kernels", counts.kernel_launches},
                                     {"connections", counts.connections},
                                     {"inline_connections", counts.inline_connections}};
  if (std::ofstream(path) << stats.dump(2) << '\n' << std::flush) return true;
  print_diagnostic(std::string("cannot write ") + path);
  return false;
}

}  // namespace
}  // namespace gradsync::cli

int main(int argc, char** argv) try {
  using namespace gradsync::cli;
  const bool as_threads = std::getenv("GRADSYNC_SIM_THREADS") != nullptr;
  const int status = as_threads ? run(argc, argv, run_as_threads) : run(argc, argv);
  const char* stats = std::getenv("GRADSYNC_SIM_STATS");
  if (stats == nullptr || !(as_threads || gradsync::sim::launched_rank() == 0)) return status;
  return write_stats(stats) || status != kSuccess ? status : kFailed;
} catch (const std::exception& error) {
  gradsync::cli::print_diagnostic(error.what());
  return gradsync::cli::kFailed;
}
