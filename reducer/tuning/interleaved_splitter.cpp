// A bucket has one dtype, but the buckets of all share one queue. So the search of fastest_plan.cpp gets a dimension
// for each dtype: a *state* says how many gradients of each have been reduced, and its time is the earliest at which
// that can be so. The last bucket before a state goes back along one dimension.
#include "reducer/tuning/interleaved_splitter.hpp"

#include <cmath>
#include <limits>
#include <utility>

namespace gradsync::detail {
namespace {

/// The search takes about a second for this many pairs of a state and a bucket.
constexpr double kMostWork = 1e8;

class InterleavedSplitter {
 public:
  explicit InterleavedSplitter(const std::vector<GradientSequence>& sequences) {
    for (const GradientSequence& sequence : sequences) axes_.push_back({&sequence});
    // In a model that is too large, the longest sequence may be cut only after every few gradients.
    while (work() > kMostWork) ++std::ranges::max_element(axes_, {}, &Axis::length)->grain;
    std::size_t states = 1;
    for (Axis& axis : axes_) axis.stride = std::exchange(states, states * (axis.length() + 1));
    earliest_us_.assign(states, 0);
    for (std::size_t state = 1; state < states; ++state) earliest_us_[state] = fastest_move(state).done_us;
  }

  [[nodiscard]] Plan plan(double cap_bytes) const {
    Plan plan;
    double due_us = earliest_us_.back();
    for (std::size_t state = earliest_us_.size() - 1; state > 0;) {
      Move move = fastest_move(state);
      const Axis& axis = *move.axis;
      const std::size_t end = axis.place_in(state);
      const auto in_time = [&](const Move& one) { return one.done_us + ((kSafetyFactor - 1) * one.cost_us) <= due_us; };
      for (std::size_t next = move.begin; next > 0 && axis.bytes(next - 1, end) <= cap_bytes; --next) {
        if (const Move wider = move_of(state, axis, next - 1); in_time(wider)) move = wider;
      }
      due_us -= (in_time(move) ? kSafetyFactor : 1) * move.cost_us;
      const auto ids = axis.sequence->ids.begin();
      plan.buckets.push_back({{ids + static_cast<std::ptrdiff_t>(axis.count(move.begin)),
                               ids + static_cast<std::ptrdiff_t>(axis.count(end))}});
      state -= (end - move.begin) * axis.stride;
    }
    std::ranges::reverse(plan.buckets);
    return plan;
  }

 private:
  /// A place on an axis is a possible cut of its sequence.
  struct Axis {
    const GradientSequence* sequence = nullptr;
    std::size_t grain = 1;
    std::size_t stride = 1;

    [[nodiscard]] std::size_t length() const { return (sequence->ids.size() + grain - 1) / grain; }
    [[nodiscard]] std::size_t count(std::size_t place) const { return std::min(place * grain, sequence->ids.size()); }
    [[nodiscard]] std::size_t place_in(std::size_t state) const { return state / stride % (length() + 1); }
    [[nodiscard]] double bytes(std::size_t begin, std::size_t end) const {
      return sequence->before_bytes[count(end)] - sequence->before_bytes[count(begin)];
    }
  };

  /// A last bucket before a state.
  struct Move {
    const Axis* axis = nullptr;
    std::size_t begin = 0;
    double cost_us = 0;
    double done_us = std::numeric_limits<double>::infinity();
    bool finds_queue_idle = false;
  };

  [[nodiscard]] double work() const {
    double states = 1;
    double moves = 0;
    for (const Axis& axis : axes_) {
      states *= static_cast<double>(axis.length() + 1);
      moves += static_cast<double>(axis.length()) / 2;
    }
    return states * moves;
  }

  [[nodiscard]] Move move_of(std::size_t state, const Axis& axis, std::size_t begin) const {
    const std::size_t end = axis.place_in(state);
    const double ready_us = axis.sequence->ready_us[axis.count(end) - 1];
    const double before_us = earliest_us_[state - ((end - begin) * axis.stride)];
    const double cost_us = axis.sequence->cost(axis.bytes(begin, end));
    return {&axis, begin, cost_us, std::max(ready_us, before_us) + cost_us, before_us <= ready_us};
  }

  [[nodiscard]] Move fastest_move(std::size_t state) const {
    Move fastest{.axis = &axes_.front()};
    for (const Axis& axis : axes_) {
      for (std::size_t begin = axis.place_in(state); begin-- > 0;) {
        const Move move = move_of(state, axis, begin);
        if (move.done_us < fastest.done_us || std::isinf(fastest.done_us)) fastest = move;
        // A larger bucket could start no sooner.
        if (move.finds_queue_idle) break;
      }
    }
    return fastest;
  }

  std::vector<Axis> axes_;
  std::vector<double> earliest_us_;
};

}  // namespace

Plan split_interleaved(const std::vector<GradientSequence>& sequences, double cap_bytes) {
  return InterleavedSplitter(sequences).plan(cap_bytes);
}

}  // namespace gradsync::detail
