// Size limits for traces and other input files, far above what real models need. docs/traces.md lists them.
#pragma once

#include <cstddef>

namespace gradsync::detail::limits {

inline constexpr std::size_t kLineBytes = std::size_t{64} << 20;
inline constexpr std::size_t kTotalBytes = std::size_t{1} << 30;
inline constexpr int kNesting = 32;
inline constexpr std::size_t kParameters = 500'000;
inline constexpr std::size_t kPasses = 4'000'000;
inline constexpr int kRanks = 1 << 20;
inline constexpr double kMicroseconds = 86'400e6;  // one day

}  // namespace gradsync::detail::limits
