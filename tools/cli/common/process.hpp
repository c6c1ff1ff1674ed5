// Starting one child process.
#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace gradsync::cli {

/// A program to start. It inherits everything that is not named here.
struct Process {
  std::vector<std::string> command;
  /// Changes to the environment. A variable without a value is removed.
  std::map<std::string, std::optional<std::string>> variables{};
  /// If this is false, its standard input is empty.
  bool reads_input = false;
  /// The descriptor that becomes its standard output.
  int output = 1;
};

class CannotRun : public std::runtime_error {
 public:
  CannotRun(const std::string& program, int error);

  /// As in a shell, this is 127 if the program was not found and otherwise 126.
  int exit_status;
};

/// Starts `process` with no signal blocked, and returns its id. It is killed when the calling thread ends. Throws
/// `CannotRun`.
pid_t start_process(Process process);

}  // namespace gradsync::cli
