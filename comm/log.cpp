#include "comm/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>

namespace gradsync::detail {

Log::Log(int rank)
    : logger_(std::make_shared<spdlog::logger>("gradsync", std::make_shared<spdlog::sinks::stderr_sink_mt>())) {
  static_assert(static_cast<int>(Level::debug) == spdlog::level::debug &&
                static_cast<int>(Level::warn) == spdlog::level::warn);
  logger_->set_pattern(fmt::format("[%H:%M:%S.%e] [gradsync rank {}] [%l] %v", rank));
  logger_->set_level(spdlog::level::warn);

  const char* wanted = std::getenv("GRADSYNC_LOG");
  if (wanted == nullptr || *wanted == '\0') return;
  const auto level = spdlog::level::from_str(wanted);
  if (level == spdlog::level::off && std::string_view(wanted) != "off") {
    warn("GRADSYNC_LOG={} is not one of debug, info, warn and off", wanted);
  } else {
    logger_->set_level(level);
  }
}

bool Log::enabled(Level level) const { return logger_->should_log(static_cast<spdlog::level::level_enum>(level)); }

void Log::write(Level level, std::string_view line) const {
  logger_->log(static_cast<spdlog::level::level_enum>(level), line);
}

}  // namespace gradsync::detail
