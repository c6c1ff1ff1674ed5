#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "tools/cli/common/host_job.hpp"
#include "tools/cli/common/supervisor.hpp"

namespace gradsync::cli {

struct RunOptions {
  JobLayout layout;
  std::chrono::milliseconds grace = SupervisorOptions().grace;
  /// If either is set, the program must be elastic, and the job outlives a process that fails.
  std::optional<int> restarts{};
  std::optional<int> spares{};
  /// The program and its arguments.
  std::vector<std::string> command;
};

/// `gradsync run`: runs this host's ranks of a program, and returns the job's exit status.
int run_job(const RunOptions& options);

}  // namespace gradsync::cli
