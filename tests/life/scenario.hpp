// Each scenario is a whole program that tests how a process starts, forks or exits. test_life.py runs the scenarios,
// and checks their output and exit status.
#pragma once

#include <chrono>
#include <functional>
#include <source_location>
#include <string>
#include <string_view>

#include <gradsync/mpi.hpp>
#include <gradsync/reducer.hpp>

namespace gradsync::test::life {

struct Job {
  int rank = 0;
  int size = 0;
  bool nccl = false;
  /// An argument from the command line, which each scenario interprets in its own way.
  std::string argument;

  [[nodiscard]] ProcessGroup make_group(std::chrono::milliseconds timeout = std::chrono::seconds(60),
                                        MPI_Comm communicator = MPI_COMM_WORLD) const;
};

/// Ends the process with a failure unless `condition` holds.
void expect(bool condition, std::string_view what, std::source_location place = std::source_location::current());

/// Runs a step in which parameter 0's gradient is `rank + 1`, and checks the mean. `between` runs after the gradient is
/// written and before it is marked ready.
void check_step(const ProcessGroup& group, Reducer& reducer, const std::function<void()>& between = {});

// fork.cpp
void child_writes_and_reads(const Job& job);
void child_touches_large_memory(const Job& job);
void child_calls_and_exits(const Job& job);

// sharing.cpp
void train_and_split(const Job& job);

// start_and_end.cpp
void report_size(const Job& job);
void retry_rendezvous(const Job& job);
void arrive_after_timeout(const Job& job);
void leave_nothing_pending(const Job& job);
void deliver_last_message(const Job& job);
void run_out_of_threads(const Job& job);
void outlive_a_rank(const Job& job);

}  // namespace gradsync::test::life
