#include "tools/cli/common/supervisor.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "tools/cli/common/descendants.hpp"
#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {
namespace {

using SignalAction = struct sigaction;

constexpr std::array kEndingSignals{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
/// After a failure, the other processes have this long to notice it and print their own errors.
constexpr std::chrono::milliseconds kTimeToNotice = std::chrono::seconds(3);
/// A process that is stuck in a driver can outlast SIGKILL. It is left behind after this long.
constexpr std::chrono::seconds kTimeToDie{10};

/// Leaves SIGHUP out under nohup.
sigset_t signals_that_end_a_job() {
  sigset_t signals{};
  sigemptyset(&signals);
  for (const int number : kEndingSignals) sigaddset(&signals, number);
  SignalAction hangup{};
  sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN) sigdelset(&signals, SIGHUP);
  return signals;
}

/// A terminal sends the signal of a key such as Ctrl-C to the whole process group.
bool is_from_keyboard(const siginfo_t& received) {
  return received.si_code == SI_KERNEL && received.si_signo != SIGHUP;
}

/// While it lives, passes `signals` on to another process, whichever of this process's threads gets them.
class SignalRelay {
 public:
  SignalRelay(const sigset_t& signals, pid_t to) {
    receiver = to;
    SignalAction relay{};
    relay.sa_flags = SA_SIGINFO | SA_RESTART;
    relay.sa_sigaction = [](int number, siginfo_t* received, void* /*context*/) {
      if (!is_from_keyboard(*received)) kill(receiver, number);
    };
    for (const int number : kEndingSignals) {
      if (sigismember(&signals, number) == 1) sigaction(number, &relay, &previous_[number]);
    }
  }
  ~SignalRelay() {
    for (const auto& [number, action] : previous_) sigaction(number, &action, nullptr);
  }
  SignalRelay(const SignalRelay&) = delete;
  SignalRelay& operator=(const SignalRelay&) = delete;

 private:
  static inline std::atomic<pid_t> receiver;
  std::map<int, SignalAction> previous_;
};

}  // namespace

std::string describe(const ProcessFailure& failure) {
  if (failure.signal == 0) return fmt::format("exited with status {}", failure.status);
  return fmt::format("was ended by signal {} ({})", failure.signal, strsignal(failure.signal));
}

int Supervisor::run(const std::vector<Process>& processes, const SupervisorOptions& options) {
  const sigset_t signals = signals_that_end_a_job();
  sigset_t original_mask{};
  std::signal(SIGCHLD, SIG_DFL);
  pthread_sigmask(SIG_BLOCK, &signals, &original_mask);
  const pid_t caller = getpid();
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    // An exception must not unwind into the copy of the caller's stack.
    [&]() noexcept {  // NOLINT(bugprone-exception-escape)
      Supervisor supervisor(options, signals);
      if (getppid() == caller) supervisor.start(processes);
      _exit(supervisor.wait());
    }();
  }
  if (const int error = errno; child < 0) {
    pthread_sigmask(SIG_SETMASK, &original_mask, nullptr);
    throw std::system_error(error, std::generic_category(), "cannot start the ranks");
  }
  const SignalRelay relay(signals, child);
  pthread_sigmask(SIG_SETMASK, &original_mask, nullptr);
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(child, &status, 0));
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  print_diagnostic(fmt::format("the process that supervises the ranks was ended by signal {}", WTERMSIG(status)));
  return 128 + WTERMSIG(status);
}

Supervisor::Supervisor(SupervisorOptions options, const sigset_t& ending_signals)
    : options_(std::move(options)), ending_signals_(ending_signals) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  sigset_t blocked = ending_signals_;
  for (const int number : {SIGCHLD, SIGPIPE}) sigaddset(&blocked, number);
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
}

void Supervisor::start(const std::vector<Process>& processes) {
  try {
    for (std::size_t index = 0; index < processes.size() && !status_; ++index) {
      running_[start_process(processes[index])] = started_++;
      take_signal(ending_signals_, {});
    }
  } catch (const CannotRun& error) {
    print_diagnostic(error.what());
    status_ = error.exit_status;
    ask_to_end(SIGTERM);
  }
}

int Supervisor::wait() {
  sigset_t signals = ending_signals_;
  sigaddset(&signals, SIGCHLD);
  while (status_ || !running_.empty()) {
    // If several children have ended, SIGCHLD names the first of them, but `waitpid` returns the oldest.
    if (const pid_t first = take_signal(signals, std::chrono::milliseconds(100)); first > 0) reap(first);
    pid_t reaped = reap(-1);
    while (reaped > 0) reaped = reap(-1);
    if (reaped < 0) break;  // no process is left

    if (!status_) kill_unwanted();
    const Clock::time_point now = Clock::now();
    if (now >= ask_at_) ask_to_end(SIGTERM);
    if (!kill_at_ || now < *kill_at_) continue;
    signal_all(SIGKILL);
    if (now < *kill_at_ + kTimeToDie) continue;
    print_diagnostic("a process of the job has not ended after SIGKILL, and is left behind");
    break;
  }
  return status_.value_or(kSuccess);
}

void Supervisor::kill_unwanted() const {
  for (const int unwanted : options_.unwanted()) {
    for (const auto& [process, index] : running_) {
      if (index == unwanted) kill(process, SIGKILL);
    }
  }
}

pid_t Supervisor::take_signal(const sigset_t& signals, std::chrono::milliseconds limit) {
  const timespec period{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(limit).count()};
  siginfo_t received{};
  const int number = sigtimedwait(&signals, &received, &period);
  if (number == SIGCHLD) return received.si_pid;
  if (number > 0) {
    status_ = status_.value_or(128 + number);
    ask_to_end(number, is_from_keyboard(received));
  }
  return 0;
}

pid_t Supervisor::reap(pid_t child) {
  int status = 0;
  const pid_t reaped = waitpid(child, &status, WNOHANG);
  const auto process = running_.extract(reaped);
  if (!process || status == 0) return reaped;
  // A process that a signal to the whole group has ended is not at fault.
  take_signal(ending_signals_, {});
  if (status_) return reaped;
  const ProcessFailure failure{.index = process.mapped(),
                               .status = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                               .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0};
  if (const Remedy remedy = options_.remedy(failure); remedy.goes_on) {
    if (remedy.successor) start({*remedy.successor});
    return reaped;
  }
  status_ = options_.on_failure(failure);
  ask_at_ = Clock::now() + std::min(kTimeToNotice, options_.grace);
  return reaped;
}

/// No process is asked twice, because a second signal makes many programs skip their cleanup, as mpirun does.
void Supervisor::ask_to_end(int number, bool group_has_it) {
  if (kill_at_) return;
  kill_at_ = Clock::now() + options_.grace;
  signal_all(number, group_has_it);
}

void Supervisor::signal_all(int number, bool group_has_it) const {
  std::vector<pid_t> all = descendants();
  if (all.empty()) {
    for (const auto& [process, index] : running_) all.push_back(process);
  }
  for (const pid_t process : all) {
    if (!group_has_it || getpgid(process) != getpgrp()) kill(process, number);
  }
}

}  // namespace gradsync::cli
