#include "tools/cli/common/local_launcher.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <optional>
#include <system_error>

#include "comm/bootstrap/launch_environment.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/progress.hpp"
#include "tools/cli/common/rank_setup.hpp"

namespace gradsync::cli {
namespace {

using Clock = std::chrono::steady_clock;

/// A set of child processes. If one fails or this process is signalled, all of them are ended.
class Job {
 public:
  explicit Job(int output) : output_(output) {
    sigemptyset(&signals_);
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) sigaddset(&signals_, number);
    std::signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &signals_, &original_mask_);
  }

  ~Job() { sigprocmask(SIG_SETMASK, &original_mask_, nullptr); }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  void start(std::vector<std::string> command) {
    std::vector<char*> words;
    words.reserve(command.size() + 1);
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    const pid_t child = fork();
    if (child < 0) throw std::system_error(errno, std::generic_category(), "cannot start a rank");
    if (child == 0) {
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      sigprocmask(SIG_SETMASK, &original_mask_, nullptr);
      dup2(output_, STDOUT_FILENO);
      execvp(words[0], words.data());
      print_diagnostic(fmt::format("cannot run {}: {}", command[0], std::generic_category().message(errno)));
      _exit(kFailed);
    }
    children_.push_back(child);
  }

  /// Waits for all children. Returns the status of the first to fail, or 128 plus the signal that this process got.
  int wait() {
    while (!children_.empty()) {
      constexpr timespec kPeriod{.tv_sec = 0, .tv_nsec = 100'000'000};
      siginfo_t received{};
      if (const int number = sigtimedwait(&signals_, &received, &kPeriod); number > 0 && number != SIGCHLD) {
        fail(128 + number);
        // A terminal signals the children itself, and mpirun skips its cleanup if it is signalled twice.
        if (received.si_code != SI_KERNEL) signal_all(SIGTERM);
      }
      std::erase_if(children_, [&](pid_t child) { return reap(child); });
      if (status_ != kSuccess && Clock::now() >= kill_at_) signal_all(SIGKILL);
    }
    return status_;
  }

 private:
  bool reap(pid_t child) {
    int status = 0;
    if (waitpid(child, &status, WNOHANG) != child) return false;
    if (WIFSIGNALED(status) && status_ == kSuccess) {
      print_diagnostic(fmt::format("a rank was ended by signal {}", WTERMSIG(status)));
    } else if (WIFEXITED(status) && WEXITSTATUS(status) > 128 && status_ == kSuccess) {
      print_diagnostic(fmt::format("a rank was ended by signal {}", WEXITSTATUS(status) - 128));
    }
    if (status != 0) fail(WIFEXITED(status) && WEXITSTATUS(status) == kBadInput ? kBadInput : kFailed);
    return true;
  }

  /// Records the first failure. The other ranks get a few seconds to print their own errors before they are killed.
  void fail(int status) {
    if (status_ != kSuccess) return;
    status_ = status;
    kill_at_ = Clock::now() + std::chrono::seconds(4);
  }

  void signal_all(int number) const {
    for (const pid_t child : children_) kill(child, number);
  }

  int output_;
  sigset_t signals_{};
  sigset_t original_mask_{};
  std::vector<pid_t> children_;
  int status_ = kSuccess;
  Clock::time_point kill_at_;
};

int launch_with_mpirun(Job& job, int ranks, const std::vector<std::string>& command) {
  // Open MPI defaults for a job on one machine: allow root, use neither ssh nor the network, and keep mpirun quiet.
  for (const auto& [name, value] : {std::pair{"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                    {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                    {"OMPI_MCA_plm", "isolated"},
                                    {"OMPI_MCA_pml", "ob1"},
                                    {"OMPI_MCA_btl", "self,vader"},
                                    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},
                                    {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                    {"OMPI_MCA_mpi_yield_when_idle", "1"},
                                    {"OMPI_MCA_orte_execute_quiet", "1"}}) {
    setenv(name, value, 0);
  }
  std::vector<std::string> words{"mpirun", "--oversubscribe",    "--bind-to", "none", "--stdin", "none",
                                 "-n",     std::to_string(ranks)};
  words.insert(words.end(), command.begin(), command.end());
  job.start(words);
  return job.wait();
}

int launch_with_store(Job& job, int ranks, const std::vector<std::string>& command) {
  std::string directory = (std::filesystem::temp_directory_path() / "gradsync-XXXXXX").string();
  if (mkdtemp(directory.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot make " + directory);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    setenv(kRankVariable, fmt::format("{} {} {}", rank, ranks, directory).c_str(), 1);
    job.start(command);
  }
  const int status = job.wait();
  std::filesystem::remove_all(directory);
  return status;
}

}  // namespace

int launch_ranks(int ranks, Backend backend, const std::vector<std::string>& arguments, int output) {
  // Under another launcher such as torchrun, each of its processes would start a separate job here.
  detail::reject_running_alone({});
  std::vector<std::string> command{std::filesystem::read_symlink("/proc/self/exe")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  if (isatty(STDERR_FILENO) != 0) setenv(kTerminalVariable, "1", 1);
  Job job(output);
  return backend == Backend::mpi ? launch_with_mpirun(job, ranks, command) : launch_with_store(job, ranks, command);
}

}  // namespace gradsync::cli
