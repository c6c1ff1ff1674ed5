#include "comm/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <cstdlib>

namespace gradsync::detail {
namespace {

auto standard_error_sink(int rank) {
  auto logger = std::make_shared<spdlog::logger>("gradsync", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern(fmt::format("[%H:%M:%S.%e] [gradsync rank {}] [%l] %v", rank));
  logger->set_level(spdlog::level::debug);
  return [logger](LogLevel level, int /*rank*/, std::string_view line) {
    static constexpr std::array kLevels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn};
    logger->log(kLevels.at(static_cast<std::size_t>(level)), line);
  };
}

}  // namespace

Log::Log(int rank, const Diagnostics& diagnostics)
    : rank_(rank), least_(diagnostics.log_level.value_or(LogLevel::warn)), sink_(diagnostics.log_sink) {
  if (!sink_) sink_ = standard_error_sink(rank);
  const char* wanted = std::getenv("GRADSYNC_LOG");
  if (diagnostics.log_level || wanted == nullptr || *wanted == '\0') return;
  const auto level = spdlog::level::from_str(wanted);
  if (level == spdlog::level::off && std::string_view(wanted) != "off") {
    warn("GRADSYNC_LOG={} is not one of debug, info, warn and off", wanted);
  } else {
    least_ = static_cast<LogLevel>(std::clamp(level, spdlog::level::debug, spdlog::level::err) - spdlog::level::debug);
  }
}

void Log::write(LogLevel level, std::string_view line) const {
  try {
    sink_(level, rank_, line);
  } catch (...) {  // NOLINT(bugprone-empty-catch): a broken log must not fail the group, and has nowhere to be reported
  }
}

}  // namespace gradsync::detail
