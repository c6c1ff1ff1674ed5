#include "tools/cli/common/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

namespace gradsync::cli {
namespace {

std::string why_it_cannot_run(const std::string& program, int error) {
  std::string reason = fmt::format("cannot run {}: {}", program, std::generic_category().message(error));
  if (program.ends_with(".py")) return reason + fmt::format("; for a script, write `python {}`", program);
  if (error == ENOENT && program.find('/') == std::string::npos && access(program.c_str(), X_OK) == 0) {
    return reason + fmt::format("; for the one in this folder, write `./{}`", program);
  }
  return reason;
}

/// Runs in the child, and returns only if the program cannot be run.
void become(Process& process, pid_t parent) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) return;
  // A shell starts a background job with SIGINT ignored, but the job must end if it is passed on.
  std::signal(SIGINT, SIG_DFL);
  sigset_t none{};
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  if (const int empty = process.reads_input ? -1 : open("/dev/null", O_RDONLY | O_CLOEXEC); empty >= 0) {
    dup2(empty, STDIN_FILENO);
  }
  dup2(process.output, STDOUT_FILENO);
  for (const auto& [name, value] : process.variables) {
    value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }
  std::vector<char*> words;
  words.reserve(process.command.size() + 1);
  for (std::string& word : process.command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(process.command[0].c_str(), words.data());
}

}  // namespace

CannotRun::CannotRun(const std::string& program, int error)
    : std::runtime_error(why_it_cannot_run(program, error)), exit_status(error == ENOENT ? 127 : 126) {}

pid_t start_process(Process process) {
  // The child writes its errno to this pipe if it cannot run the program. Running it closes the pipe.
  std::array<int, 2> errors{};
  if (pipe2(errors.data(), O_CLOEXEC) != 0) throw CannotRun(process.command[0], errno);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) become(process, parent);
  int error = errno;
  if (child == 0) _exit(write(errors[1], &error, sizeof(error)) > 0 ? 127 : 126);
  close(errors[1]);
  const bool failed = child < 0 || read(errors[0], &error, sizeof(error)) > 0;
  close(errors[0]);
  if (failed) throw CannotRun(process.command[0], error);
  return child;
}

}  // namespace gradsync::cli
