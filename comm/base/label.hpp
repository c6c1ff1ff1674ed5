#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace gradsync::detail {

/// Names what a rank is doing, for error messages, the flight recorder and the profiler.
struct Label {
  /// A string literal, such as "allreduce", "start-up" or "bucket".
  const char* what = "";
  /// The bucket's number, or -1.
  std::int64_t index = -1;
  /// The training step, or -1.
  std::int64_t step = -1;
  /// The number of the operation's entry in the flight recorder, or 0.
  std::uint64_t record = 0;

  /// Returns, for example, "bucket 1".
  [[nodiscard]] std::string text() const { return index < 0 ? what : fmt::format("{} {}", what, index); }
  /// Returns, for example, "bucket 1 of step 7".
  [[nodiscard]] std::string text_with_step() const {
    return step < 0 ? text() : fmt::format("{} of step {}", text(), step);
  }
  /// Returns, for example, "step 7 failed in bucket 1: " followed by `cause`.
  [[nodiscard]] std::string failed(std::string_view cause) const {
    return step < 0 ? fmt::format("{} failed: {}", text(), cause)
                    : fmt::format("step {} failed in {}: {}", step, text(), cause);
  }
};

}  // namespace gradsync::detail
