#pragma once

#include <fmt/core.h>

#include <chrono>
#include <string_view>

#include "tools/watch.hpp"

namespace gradsync::cli {

/// Ends the process if a blocking MPI or NCCL call hangs. It waits 5 s longer than `timeout`, so that gradsync's own
/// timeouts, which can name the rank at fault, fire first.
inline tools::Watch exit_on_timeout(std::string_view what, std::chrono::milliseconds timeout) {
  const auto limit = timeout + std::chrono::seconds(5);
  return {limit, fmt::format("{} has not returned in {:g} s: a rank is stopped or missing", what,
                             std::chrono::duration<double>(limit).count())};
}

}  // namespace gradsync::cli
