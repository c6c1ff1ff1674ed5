#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace gradsync::cli {

/// Set for the ranks by a launching `gradsync` whose standard error is a terminal, since theirs is then a pipe.
inline constexpr const char* kTerminalVariable = "GRADSYNC_REPLAY_TERMINAL";

/// A line on standard error that rewrites itself, if that is a terminal.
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
