#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <stdexcept>
#include <string_view>

namespace gradsync::cli {

inline constexpr int kSuccess = 0;
inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;

/// Bad usage or a bad input file. The tool exits with `kBadInput`.
class BadInput : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Prints a line to standard error with a single write, so that the lines of several ranks do not interleave.
inline void print_diagnostic(std::string_view message) {
  std::fputs(fmt::format("gradsync: {}\n", message).c_str(), stderr);
}

}  // namespace gradsync::cli
