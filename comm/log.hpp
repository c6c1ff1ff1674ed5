#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

namespace spdlog {
class logger;  // NOLINT(readability-identifier-naming)
}

namespace gradsync::detail {

/// Writes to standard error with the rank on each line, at the level that GRADSYNC_LOG names (default `warn`). It is
/// not registered with spdlog, so the application's own loggers are unaffected.
class Log {
 public:
  explicit Log(int rank);

  template <class... Args>
  void debug(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled(Level::debug)) write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
  }
  template <class... Args>
  void info(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled(Level::info)) write(Level::info, fmt::format(format, std::forward<Args>(args)...));
  }
  template <class... Args>
  void warn(fmt::format_string<Args...> format, Args&&... args) const {
    if (enabled(Level::warn)) write(Level::warn, fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  enum class Level : std::uint8_t { debug = 1, info, warn };

  [[nodiscard]] bool enabled(Level level) const;
  void write(Level level, std::string_view line) const;

  std::shared_ptr<spdlog::logger> logger_;
};

}  // namespace gradsync::detail
