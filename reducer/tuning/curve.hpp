#pragma once

#include <algorithm>
#include <vector>

#include <gradsync/planning.hpp>

namespace gradsync::detail {

/// Time as a piecewise linear, non-decreasing function of size. The first knot is at size 0, and the last segment
/// extends without end.
class Curve {
 public:
  /// Needs at least two knots, sorted by size.
  explicit Curve(std::vector<AllreduceTime> knots) : knots_(std::move(knots)) {}

  [[nodiscard]] const std::vector<AllreduceTime>& knots() const { return knots_; }

  /// The slope of the segment that starts at knot `index`.
  [[nodiscard]] double slope(std::size_t index) const {
    index = std::min(index, knots_.size() - 2);
    return (knots_[index + 1].time_us - knots_[index].time_us) /
           (knots_[index + 1].size_bytes - knots_[index].size_bytes);
  }

  double operator()(double size_bytes) const {
    const auto knot = std::ranges::upper_bound(knots_, size_bytes, {}, &AllreduceTime::size_bytes) - 1;
    return knot->time_us + (slope(static_cast<std::size_t>(knot - knots_.begin())) * (size_bytes - knot->size_bytes));
  }

  /// Returns the curve that takes `time_factor` times as long for `size_factor` times the size.
  [[nodiscard]] Curve stretched(double size_factor, double time_factor) const {
    std::vector<AllreduceTime> knots = knots_;
    for (AllreduceTime& knot : knots) knot = {knot.size_bytes * size_factor, knot.time_us * time_factor};
    return Curve(std::move(knots));
  }

 private:
  std::vector<AllreduceTime> knots_;
};

/// Returns the curve that is `merge(a(size), b(size))` at the knots of both, and where they cross.
template <class Merge>
Curve combine(const Curve& a, const Curve& b, Merge merge) {
  std::vector<AllreduceTime> knots = a.knots();
  knots.insert(knots.end(), b.knots().begin(), b.knots().end());
  // Two huge sizes give the last segment the slope that the result has in the end.
  knots.insert(knots.end(), {{0x1p60, 0}, {0x1p61, 0}});
  std::ranges::sort(knots, {}, &AllreduceTime::size_bytes);
  knots.erase(std::ranges::unique(knots, {}, &AllreduceTime::size_bytes).begin(), knots.end());
  const auto lead_us = [&](double size_bytes) { return a(size_bytes) - b(size_bytes); };
  std::vector<AllreduceTime> merged;
  const auto add = [&](double size_bytes) { merged.push_back({size_bytes, merge(a(size_bytes), b(size_bytes))}); };
  double from = 0;
  for (const AllreduceTime& knot : knots) {
    const double to = knot.size_bytes;
    if (lead_us(from) * lead_us(to) < 0) {
      const double crossing = from + ((to - from) * lead_us(from) / (lead_us(from) - lead_us(to)));
      if (crossing > from && crossing < to) add(crossing);
    }
    add(from = to);
  }
  return Curve(std::move(merged));
}

inline Curve slower_of(const Curve& a, const Curve& b) { return combine(a, b, std::ranges::max); }
inline Curve faster_of(const Curve& a, const Curve& b) { return combine(a, b, std::ranges::min); }

}  // namespace gradsync::detail
