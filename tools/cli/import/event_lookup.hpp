// Looking events up by their time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <ranges>

namespace gradsync::cli {

inline constexpr double kNever = std::numeric_limits<double>::infinity();
/// How far to look among the events of other threads.
inline constexpr std::size_t kMostLooks = 256;

/// The events whose `time` is in [begin, end), of a list sorted by that.
template <class List, class Time>
auto between(const List& list, double begin, double end, Time time) {
  const auto first = std::ranges::lower_bound(list, begin, {}, time);
  return std::ranges::subrange(first, std::ranges::lower_bound(first, list.end(), end, {}, time));
}

}  // namespace gradsync::cli
