// Looking events up by their time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <ranges>

namespace gradsync::cli {

inline constexpr double kNever = std::numeric_limits<double>::infinity();
/// Bounds a search for an event of one thread among the events of others.
inline constexpr std::size_t kMaxEventsSearched = 256;

/// Returns the events whose `time` is in [begin, end). `list` must be sorted by `time`.
template <class List, class Time>
auto between(const List& list, double begin, double end, Time time) {
  const auto first = std::ranges::lower_bound(list, begin, {}, time);
  return std::ranges::subrange(first, std::ranges::lower_bound(first, list.end(), end, {}, time));
}

}  // namespace gradsync::cli
