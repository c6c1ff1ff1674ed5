// Gradients stand in a row by when they are ready, and a plan cuts the row. A bucket runs when its last gradient is
// ready and the bucket before it is done, so the soonest that the first i gradients can be done is
//
//   soonest[i] = min over j < i of  max(soonest[j], ready[i - 1]) + cost(bytes of the gradients from j up to i).
#include <algorithm>
#include <deque>
#include <limits>
#include <map>

#include "reducer/tuning/cost.hpp"
#include "reducer/tuning/played_steps.hpp"

namespace gradsync {
namespace detail {
namespace {

class Cutter {
 public:
  /// `ready_us` ascends. `before_bytes` has one more entry: the bytes before each gradient, and then of all.
  Cutter(std::vector<double> ready_us, std::vector<double> before_bytes, Curve cost)
      : ready_us_(std::move(ready_us)),
        before_bytes_(std::move(before_bytes)),
        cost_(std::move(cost)),
        soonest_us_(before_bytes_.size()),
        cut_(before_bytes_.size()),
        pieces_(cost_.knots().size()) {
    for (std::size_t i = 1; i < cut_.size(); ++i) solve(i);
  }

  /// Where the buckets begin, from the last one back.
  ///
  /// Only the end of the step counts, so most buckets have time to spare. Each takes as many more gradients as fit
  /// `usual_bytes` and would still be done in time if it ran half as long again. That leaves few buckets, and a plan
  /// that a slower day does not spoil.
  [[nodiscard]] std::vector<std::size_t> cuts(double usual_bytes) const {
    constexpr double kCaution = 1.5;
    std::vector<std::size_t> all;
    double due_us = soonest_us_.back();
    for (std::size_t i = ready_us_.size(); i > 0; i = all.back()) {
      const auto in_time = [&](std::size_t j) { return start_us(j, i) + (kCaution * cost_(bytes(j, i))) <= due_us; };
      std::size_t cut = cut_[i];
      for (std::size_t j = cut; j-- > 0;) {
        if (bytes(j, i) > usual_bytes || ready_us_[i - 1] + (kCaution * cost_(bytes(j, i))) > due_us) break;
        if (in_time(j)) cut = j;
      }
      due_us -= (in_time(cut) ? kCaution : 1) * cost_(bytes(cut, i));
      all.push_back(cut);
    }
    return all;
  }

 private:
  /// The candidates j whose bucket's size falls on one straight piece of the cost. Along it, which of them is best does
  /// not depend on i, so a queue of ascending values finds it. That makes the whole O(gradients x pieces).
  struct Piece {
    std::deque<std::size_t> candidates;
    std::size_t next = 0;
  };

  [[nodiscard]] double bytes(std::size_t j, std::size_t i) const { return before_bytes_[i] - before_bytes_[j]; }
  [[nodiscard]] double start_us(std::size_t j, std::size_t i) const {
    return std::max(soonest_us_[j], ready_us_[i - 1]);
  }

  void solve(std::size_t i) {
    // Of the j that are done before the bucket is ready, the last makes it smallest.
    while (idle_ + 1 < i && soonest_us_[idle_ + 1] <= ready_us_[i - 1]) ++idle_;
    soonest_us_[i] = std::numeric_limits<double>::infinity();
    consider(idle_, i);
    const std::vector<AllreduceTime>& knots = cost_.knots();
    for (std::size_t index = knots.size(); index-- > 0;) {
      auto& [candidates, next] = pieces_[index];
      const double slope = cost_.slope(index);
      for (; next < i && bytes(next, i) >= knots[index].size_bytes; ++next) {
        while (!candidates.empty() &&
               soonest_us_[candidates.back()] + (slope * bytes(candidates.back(), next)) > soonest_us_[next]) {
          candidates.pop_back();
        }
        candidates.push_back(next);
      }
      const auto has_left = [&](std::size_t j) {
        return j <= idle_ || (index + 1 < knots.size() && bytes(j, i) >= knots[index + 1].size_bytes);
      };
      while (!candidates.empty() && has_left(candidates.front())) candidates.pop_front();
      if (!candidates.empty()) consider(candidates.front(), i);
    }
  }

  void consider(std::size_t j, std::size_t i) {
    const double done_us = start_us(j, i) + cost_(bytes(j, i));
    if (done_us >= soonest_us_[i]) return;
    soonest_us_[i] = done_us;
    cut_[i] = j;
  }

  std::vector<double> ready_us_;
  std::vector<double> before_bytes_;
  Curve cost_;
  std::vector<double> soonest_us_;
  /// The best j for each i.
  std::vector<std::size_t> cut_;
  std::vector<Piece> pieces_;
  std::size_t idle_ = 0;
};

/// By parameter: when the last rank has it, in the average step.
std::vector<double> typical_ready_us(const std::vector<PlayedStep>& steps, std::size_t parameter_count, bool overlap) {
  std::vector<double> ready_us(parameter_count);
  for (const PlayedStep& step : steps) {
    for (ParameterId id = 0; id < parameter_count; ++id) {
      double last_us = 0;
      for (const PlayedPass& pass : step) last_us = std::max(last_us, overlap ? pass.settled_us[id] : pass.end_us);
      ready_us[id] += last_us / static_cast<double>(steps.size());
    }
  }
  return ready_us;
}

}  // namespace
}  // namespace detail

Plan fastest_plan(const Trace& trace, const CostModel& model, const Scenario& scenario) {
  using namespace detail;
  const ParameterTable parameters(trace.parameters);
  const std::vector<PlayedStep> steps = played_steps(trace, parameters, scenario);
  const std::vector<double> ready_us = typical_ready_us(steps, parameters.size(), scenario.options.overlap);
  std::vector<ParameterId> order = steps[0][0].order;
  std::vector<std::size_t> position(order.size());
  for (std::size_t i = 0; i < order.size(); ++i) position[order[i]] = i;
  const auto turn = [&](ParameterId id) { return std::pair(ready_us[id], position[id]); };
  std::ranges::sort(order, {}, turn);

  std::map<DType, std::vector<ParameterId>> rows;
  for (const ParameterId id : order) rows[parameters[id].dtype].push_back(id);
  Plan plan;
  for (auto& [dtype, row] : rows) {
    std::vector<double> times_us;
    std::vector<double> before_bytes{0};
    for (const ParameterId id : row) {
      times_us.push_back(ready_us[id]);
      before_bytes.push_back(before_bytes.back() + static_cast<double>(parameters.size_bytes(id)));
    }
    const Cutter cutter(std::move(times_us), std::move(before_bytes), bucket_curve(model, scenario, dtype));
    for (const std::size_t cut : cutter.cuts(static_cast<double>(scenario.options.bucket_bytes))) {
      plan.buckets.push_back({{row.begin() + static_cast<std::ptrdiff_t>(cut), row.end()}});
      row.resize(cut);
    }
  }
  std::ranges::sort(plan.buckets, {}, [&](const Bucket& bucket) { return turn(bucket.parameters.back()); });
  if (rows.size() < 2) return plan;

  // Planned apart, the types' buckets may get in each other's way.
  Scenario trial = scenario;
  trial.options.plan_file.clear();
  trial.options.plan = plan;
  const double step_us = predict(trace, model, trial).step_us;
  trial.options.plan.reset();
  Prediction usual = predict(trace, model, trial);
  return usual.step_us < step_us ? std::move(usual.plan) : std::move(plan);
}

}  // namespace gradsync
