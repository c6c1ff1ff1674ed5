#pragma once

#include <fmt/core.h>

#include <chrono>
#include <string_view>

#include "tools/watch.hpp"

namespace gradsync::cli {

/// Waits longer than `timeout`, to give gradsync's own deadlines, which can name a culprit, the first word.
inline tools::Watch watch_over(std::string_view what, std::chrono::milliseconds timeout) {
  const auto limit = timeout + std::chrono::seconds(5);
  return {limit, fmt::format("{} has not returned in {:g} s: a rank is stopped or missing", what,
                             std::chrono::duration<double>(limit).count())};
}

}  // namespace gradsync::cli
