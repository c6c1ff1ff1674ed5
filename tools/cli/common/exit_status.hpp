#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <stdexcept>
#include <string_view>

namespace gradsync::cli {

inline constexpr int kAllRight = 0;
inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;

/// Ends the command with `kBadInput`.
class BadInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One write, so that the lines of several ranks do not mix.
inline void complain(std::string_view message) { std::fputs(fmt::format("gradsync: {}\n", message).c_str(), stderr); }

}  // namespace gradsync::cli
