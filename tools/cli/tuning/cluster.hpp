#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include <gradsync/planning.hpp>

#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

struct Forecast {
  int ranks = 0;
  int hosts = 0;
  Prediction prediction{};
  /// The predictions at the two ends of what the costs may be.
  Prediction best{};
  Prediction worst{};
  /// Whether a link that the job needs has not been measured at all.
  bool is_assumed = false;

  [[nodiscard]] bool is_measured() const { return !is_assumed && best.communication_us == worst.communication_us; }
  [[nodiscard]] std::array<double, 2> range_of(double Prediction::* field) const {
    const auto [low, high] = std::minmax({best.*field, prediction.*field, worst.*field});
    return {low, high};
  }
};

/// The hosts and links that predictions are made for. If a link is needed but its costs are unknown, typical ones are
/// assumed, and `basis` says so.
class Cluster {
 public:
  /// Links given by the options' files and flags override those of `known`.
  Cluster(const TuningOptions& options, const Trace& trace, CostModel known = {});

  [[nodiscard]] const CostModel& known() const { return known_; }
  [[nodiscard]] Scenario scenario(int ranks) const;
  /// The cost model with only the links that a job of `ranks` ranks uses. `outlook` picks among those that are assumed.
  [[nodiscard]] CostModel costs(int ranks, Outlook outlook = Outlook::likely) const;
  /// The world sizes that the options ask for, or else `otherwise`.
  [[nodiscard]] std::vector<int> rank_counts(std::vector<int> otherwise) const;

  /// Without a `plan`, the buckets are those that the options ask for.
  [[nodiscard]] Forecast forecast(int ranks, const std::optional<Plan>& plan = {}) const;
  [[nodiscard]] std::vector<Forecast> forecasts(const std::vector<int>& rank_counts) const;
  /// Describes, for the user, where the costs behind those forecasts come from.
  [[nodiscard]] std::string basis(const std::vector<int>& rank_counts) const;
  /// Says which measurement would narrow their ranges. It is empty if they have none.
  [[nodiscard]] static std::string next_measurement(const std::vector<Forecast>& forecasts);

 private:
  const TuningOptions& options_;
  const Trace& trace_;
  CostModel known_;
  Scenario scenario_;
};

/// The world sizes 2, 4, 8, ..., 16,384.
std::vector<int> doubling_ranks();

/// Fits a cost model by running `gradsync bench` on up to `ranks` local ranks.
CostModel measure_this_machine(int ranks);

}  // namespace gradsync::cli
