// Finds the buckets that end a step soonest, by dynamic programming. Gradients of one dtype are sorted by when
// they are ready, and a plan cuts that sequence into buckets. A bucket starts when its last gradient is ready and the
// previous bucket is done, so the earliest time at which the first i gradients can be reduced is
//
//   earliest[i] = min over j < i of  max(earliest[j], ready[i - 1]) + cost(bytes of the gradients from j up to i).
//
// interleaved_splitter.cpp does the same for several dtypes.
#include <algorithm>
#include <deque>
#include <limits>
#include <map>

#include "reducer/tuning/cost.hpp"
#include "reducer/tuning/interleaved_splitter.hpp"
#include "reducer/tuning/played_steps.hpp"

namespace gradsync {
namespace detail {
namespace {

class BucketSplitter {
 public:
  /// `ready_us` is sorted. `before_bytes` holds the prefix sums of the sizes, so it has one more entry.
  BucketSplitter(std::vector<double> ready_us, std::vector<double> before_bytes, Curve cost)
      : ready_us_(std::move(ready_us)),
        before_bytes_(std::move(before_bytes)),
        cost_(std::move(cost)),
        earliest_us_(before_bytes_.size()),
        cut_(before_bytes_.size()),
        pieces_(cost_.knots().size()) {
    for (std::size_t i = 1; i < cut_.size(); ++i) solve(i);
  }

  /// Returns the index of each bucket's first gradient, last bucket first. Only the end of the step matters, so most
  /// buckets have slack. Each is extended up to `cap_bytes` as long as it would still finish in time if it took
  /// `kSafetyFactor` times as long. That gives few buckets, and a plan that tolerates a slower network.
  [[nodiscard]] std::vector<std::size_t> cuts(double cap_bytes) const {
    std::vector<std::size_t> all;
    double due_us = earliest_us_.back();
    for (std::size_t i = ready_us_.size(); i > 0; i = all.back()) {
      const auto in_time = [&](std::size_t j) {
        return start_us(j, i) + (kSafetyFactor * cost_(bytes(j, i))) <= due_us;
      };
      std::size_t cut = cut_[i];
      for (std::size_t j = cut; j-- > 0;) {
        if (bytes(j, i) > cap_bytes || ready_us_[i - 1] + (kSafetyFactor * cost_(bytes(j, i))) > due_us) break;
        if (in_time(j)) cut = j;
      }
      due_us -= (in_time(cut) ? kSafetyFactor : 1) * cost_(bytes(cut, i));
      all.push_back(cut);
    }
    return all;
  }

 private:
  /// The cuts j whose bucket size lies on one linear segment of the cost curve. There, which j is best does not depend
  /// on i, so a monotonic queue finds it. That makes the search O(gradients x segments).
  struct Piece {
    std::deque<std::size_t> candidates;
    std::size_t next = 0;
  };

  [[nodiscard]] double bytes(std::size_t j, std::size_t i) const { return before_bytes_[i] - before_bytes_[j]; }
  [[nodiscard]] double start_us(std::size_t j, std::size_t i) const {
    return std::max(earliest_us_[j], ready_us_[i - 1]);
  }

  void solve(std::size_t i) {
    // Among the cuts whose earlier buckets are done before this one is ready, the last gives the smallest bucket.
    while (idle_ + 1 < i && earliest_us_[idle_ + 1] <= ready_us_[i - 1]) ++idle_;
    earliest_us_[i] = std::numeric_limits<double>::infinity();
    consider(idle_, i);
    const std::vector<AllreduceTime>& knots = cost_.knots();
    for (std::size_t index = knots.size(); index-- > 0;) {
      auto& [candidates, next] = pieces_[index];
      const double slope = cost_.slope(index);
      for (; next < i && bytes(next, i) >= knots[index].size_bytes; ++next) {
        while (!candidates.empty() &&
               earliest_us_[candidates.back()] + (slope * bytes(candidates.back(), next)) > earliest_us_[next]) {
          candidates.pop_back();
        }
        candidates.push_back(next);
      }
      const auto is_expired = [&](std::size_t j) {
        return j <= idle_ || (index + 1 < knots.size() && bytes(j, i) >= knots[index + 1].size_bytes);
      };
      while (!candidates.empty() && is_expired(candidates.front())) candidates.pop_front();
      if (!candidates.empty()) consider(candidates.front(), i);
    }
  }

  void consider(std::size_t j, std::size_t i) {
    const double done_us = start_us(j, i) + cost_(bytes(j, i));
    if (done_us >= earliest_us_[i]) return;
    earliest_us_[i] = done_us;
    cut_[i] = j;
  }

  std::vector<double> ready_us_;
  std::vector<double> before_bytes_;
  Curve cost_;
  std::vector<double> earliest_us_;
  /// The best j for each i.
  std::vector<std::size_t> cut_;
  std::vector<Piece> pieces_;
  std::size_t idle_ = 0;
};

/// For each parameter, when its gradient is ready on the slowest rank, averaged over the steps.
std::vector<double> typical_ready_us(const std::vector<PlayedStep>& steps, std::size_t parameter_count, bool overlap) {
  std::vector<double> ready_us(parameter_count);
  for (const PlayedStep& step : steps) {
    for (ParameterId id = 0; id < parameter_count; ++id) {
      double last_us = 0;
      for (const PlayedPass& pass : step) last_us = std::max(last_us, overlap ? pass.ready_us[id] : pass.end_us);
      ready_us[id] += last_us / static_cast<double>(steps.size());
    }
  }
  return ready_us;
}

}  // namespace
}  // namespace detail

Plan fastest_plan(const Trace& trace, const CostModel& cost_model, const Scenario& scenario) {
  using namespace detail;
  const ParameterTable parameters(trace.parameters);
  const std::vector<PlayedStep> steps = played_steps(trace, parameters, scenario);
  const std::vector<double> ready_us = typical_ready_us(steps, parameters.size(), scenario.options.overlap);
  std::vector<ParameterId> order = steps[0][0].order;
  std::vector<std::size_t> position(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) position[order[i]] = i;
  const auto sort_key = [&](ParameterId id) { return std::pair(ready_us[id], position[id]); };
  std::ranges::sort(order, {}, sort_key);

  std::map<DType, std::vector<ParameterId>> by_dtype;
  for (const ParameterId id : order) by_dtype[parameters[id].dtype].push_back(id);
  std::vector<GradientSequence> sequences;
  for (const auto& [dtype, ids] : by_dtype) {
    GradientSequence& sequence =
        sequences.emplace_back(GradientSequence{ids, {}, {0}, bucket_curve(cost_model, scenario, dtype)});
    for (const ParameterId id : ids) {
      sequence.ready_us.push_back(ready_us[id]);
      sequence.before_bytes.push_back(sequence.before_bytes.back() + static_cast<double>(parameters.size_bytes(id)));
    }
  }
  const auto cap_bytes = static_cast<double>(scenario.options.bucket_bytes);
  if (sequences.size() != 1) return split_interleaved(sequences, cap_bytes);

  auto& [ids, times_us, before_bytes, cost] = sequences[0];
  Plan plan;
  for (const std::size_t cut : BucketSplitter(times_us, before_bytes, cost).cuts(cap_bytes)) {
    plan.buckets.push_back({{ids.begin() + static_cast<std::ptrdiff_t>(cut), ids.end()}});
    ids.resize(cut);
  }
  std::ranges::reverse(plan.buckets);
  return plan;
}

}  // namespace gradsync
