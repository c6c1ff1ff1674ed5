#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <span>

#include "tests/life/mpi_ledger.hpp"
#include "tests/life/scenario.hpp"

namespace gradsync::test::life {

ProcessGroup Job::make_group(std::chrono::milliseconds timeout, MPI_Comm communicator) const {
  return nccl ? make_nccl_group(communicator, {.device = rank, .timeout = timeout})
              : make_mpi_group(communicator, {.timeout = timeout});
}

void expect(bool condition, std::string_view what, std::source_location place) {
  if (condition) return;
  fmt::print(stderr, "{}:{}: expected {}\n", place.file_name(), place.line(), what);
  std::_Exit(1);
}

// The host can access the gradient directly on NCCL too, because simulated device memory is host memory.
void check_step(const ProcessGroup& group, Reducer& reducer, const std::function<void()>& between) {
  const std::span values(static_cast<float*>(reducer.gradient(0).data), reducer.gradient(0).count);
  reducer.begin();
  std::ranges::fill(values, static_cast<float>(group.rank() + 1));
  if (between) between();
  reducer.mark_ready(0);
  reducer.finish().synchronize();
  expect(std::ranges::count(values, static_cast<float>(group.size() + 1) / 2) == std::ssize(values), "the mean");
}

}  // namespace gradsync::test::life

// The arguments are the scenario, the backend and the scenario's own argument.
int main(int argc, char** argv) try {
  using namespace gradsync::test::life;
  const std::map<std::string, void (*)(const Job&)> scenarios{
      {"child_writes_and_reads", child_writes_and_reads},
      {"child_touches_large_memory", child_touches_large_memory},
      {"child_calls_and_exits", child_calls_and_exits},
      {"train_and_split", train_and_split},
      {"report_size", report_size},
      {"retry_rendezvous", retry_rendezvous},
      {"arrive_after_timeout", arrive_after_timeout},
      {"leave_nothing_pending", leave_nothing_pending},
      {"deliver_last_message", deliver_last_message},
      {"run_out_of_threads", run_out_of_threads},
      {"outlive_a_rank", outlive_a_rank}};
  expect(argc == 4, "three arguments");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  Job job{.nccl = std::string_view(argv[2]) == "nccl", .argument = argv[3]};
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &job.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &job.size);
  scenarios.at(argv[1])(job);
  MPI_Finalize();
  fmt::print("{}\n", describe_ledger());
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
