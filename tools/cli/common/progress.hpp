#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace gradsync::cli {

/// The local launcher sets this if its standard error is a terminal, because the ranks themselves see only a pipe.
inline constexpr const char* kTerminalVariable = "GRADSYNC_REPLAY_TERMINAL";

/// A progress line that is updated in place on standard error, and shown only on a terminal.
class Progress {
 public:
  explicit Progress(bool wanted = true)
      : shown_(wanted && (isatty(STDERR_FILENO) != 0 || std::getenv(kTerminalVariable) != nullptr)) {}
  ~Progress() {
    if (shown_) std::fputs("\r\033[K", stderr);
  }
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  // The cursor goes back to the start, so a message from any rank overwrites the line instead of being appended to it.
  void show(std::string_view line) const {
    if (shown_) fmt::print(stderr, "\033[K{}\r", line);
  }

 private:
  bool shown_;
};

}  // namespace gradsync::cli
