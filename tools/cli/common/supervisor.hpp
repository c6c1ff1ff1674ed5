#pragma once

#include <chrono>
#include <csignal>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "tools/cli/common/process.hpp"

namespace gradsync::cli {

/// How a process failed: by exiting with `status`, or by `signal`. The other one is 0.
struct ProcessFailure {
  int index = 0;
  int status = 0;
  int signal = 0;
};

/// Returns words such as "exited with status 1".
std::string describe(const ProcessFailure& failure);

/// What is to be done about a failure. By default the job ends.
struct Remedy {
  bool goes_on = false;
  /// A process to start, which gets the next free index.
  std::optional<Process> successor{};
};

/// The functions run in a forked copy of this process.
struct SupervisorOptions {
  /// Reports the first failure that has no remedy, and returns the job's exit status.
  std::function<int(const ProcessFailure&)> on_failure;
  /// How long processes have between the signal that asks them to end and SIGKILL.
  std::chrono::milliseconds grace = std::chrono::seconds(5);
  std::function<Remedy(const ProcessFailure&)> remedy = [](const ProcessFailure& /*failure*/) { return Remedy(); };
  /// Is called about ten times a second, and returns the indices of processes to kill.
  std::function<std::vector<int>()> unwanted = [] { return std::vector<int>(); };
};

/// Runs processes as one job. If one of them fails without a remedy, or if the caller is signalled or killed, it ends
/// all of them and everything that they started.
///
/// The supervisor is a forked child of the caller, so that it outlives a SIGKILL of the caller. It adopts the job's
/// orphans, so every process of the job remains its descendant. The job stays in the caller's process group, where it
/// can read from the terminal and gets Ctrl-C and Ctrl-Z as any other command does.
class Supervisor {
 public:
  /// Returns 0 once all processes have succeeded. Otherwise it returns what `on_failure` did, 128 plus the signal that
  /// the caller got, or `CannotRun::exit_status`.
  static int run(const std::vector<Process>& processes, const SupervisorOptions& options);

 private:
  using Clock = std::chrono::steady_clock;

  Supervisor(SupervisorOptions options, const sigset_t& ending_signals);

  void start(const std::vector<Process>& processes);
  int wait();
  void kill_unwanted() const;
  /// Waits for one of `signals`, and ends the job unless it is SIGCHLD. Returns the child that has ended, or 0.
  pid_t take_signal(const sigset_t& signals, std::chrono::milliseconds limit);
  /// Collects `child`, or any child for -1, if it has ended. Returns as `waitpid` does.
  pid_t reap(pid_t child);
  void ask_to_end(int number, bool group_has_it = false);
  void signal_all(int number, bool group_has_it = false) const;

  SupervisorOptions options_;
  sigset_t ending_signals_;
  /// The index of each process that has been started and has not ended.
  std::map<pid_t, int> running_;
  int started_ = 0;
  /// The job's exit status, once it is ending.
  std::optional<int> status_;
  Clock::time_point ask_at_ = Clock::time_point::max();
  std::optional<Clock::time_point> kill_at_;
};

}  // namespace gradsync::cli
