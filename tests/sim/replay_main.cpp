// The `gradsync` command on the simulated device. Ranks are processes, as in the real command, unless
// GRADSYNC_SIM_THREADS is set: then `--ranks` threads of this process play them over NCCL.
#include <cstdlib>
#include <future>
#include <vector>

#include <gradsync/nccl.hpp>

#include "tests/support/memory_store.hpp"
#include "tools/cli/run.hpp"
#include "tools/cli/status.hpp"

namespace gradsync::cli {
namespace {

int run_rank(const JobOptions& options, const Task& task, const Store& store, int rank, int ranks) {
  try {
    const auto group = make_nccl_group(store, rank, ranks, {.device = rank, .timeout = options.timeout});
    return task.run(group) ? kAllRight : kFailed;
  } catch (const Error& error) {
    complain(error.what());
    return kFailed;
  }
}

int run_as_threads(const JobOptions& options, const Task& task) {
  task.check_resources(0);
  const Store store = test::memory_store();
  const int size = options.ranks.value_or(2);
  std::vector<std::future<int>> ranks(static_cast<std::size_t>(size));
  int rank = 0;
  for (auto& result : ranks) {
    result = std::async(std::launch::async, [&, own = rank++] { return run_rank(options, task, store, own, size); });
  }
  int status = kAllRight;
  for (auto& result : ranks) status = std::max(status, result.get());
  return status;
}

}  // namespace
}  // namespace gradsync::cli

int main(int argc, char** argv) {
  using namespace gradsync::cli;
  return std::getenv("GRADSYNC_SIM_THREADS") == nullptr ? run(argc, argv) : run(argc, argv, run_as_threads);
}
