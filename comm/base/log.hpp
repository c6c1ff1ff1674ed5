#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

#include <gradsync/process_group.hpp>

namespace gradsync::detail {

/// Writes to the caller's sink, or else to standard error with the rank on each line. It is not registered with spdlog,
/// so the application's own loggers are unaffected.
class Log {
 public:
  Log(int rank, const Diagnostics& diagnostics);

  template <class... Args>
  void debug(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled(LogLevel::debug)) write(LogLevel::debug, fmt::format(format, std::forward<Args>(args)...));
  }
  template <class... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled(LogLevel::info)) write(LogLevel::info, fmt::format(format, std::forward<Args>(args)...));
  }
  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled(LogLevel::warn)) write(LogLevel::warn, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  [[nodiscard]] bool enabled(LogLevel level) const { return level >= least_; }
  void write(LogLevel level, std::string_view line) const;

  int rank_;
  LogLevel least_;
  decltype(Diagnostics::log_sink) sink_;
};

}  // namespace gradsync::detail
