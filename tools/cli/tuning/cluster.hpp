#pragma once

#include <string>
#include <vector>

#include <gradsync/planning.hpp>

#include "tools/cli/tuning/options.hpp"

namespace gradsync::cli {

struct Forecast {
  int ranks = 0;
  int hosts = 0;
  Prediction prediction{};
};

/// The hosts and links that predictions are made for. If a link is needed but its costs are unknown, typical ones are
/// assumed, and `basis` says so.
class Cluster {
 public:
  /// Links given by the options' files and flags override those of `known`.
  Cluster(const TuningOptions& options, const Trace& trace, CostModel known = {});

  [[nodiscard]] const CostModel& known() const { return known_; }
  [[nodiscard]] Scenario scenario(int ranks) const;
  /// The cost model with only the links that a job of `ranks` ranks uses.
  [[nodiscard]] CostModel costs(int ranks) const;
  /// The world sizes that the options ask for, or else `otherwise`.
  [[nodiscard]] std::vector<int> rank_counts(std::vector<int> otherwise) const;

  [[nodiscard]] Forecast forecast(int ranks) const;
  [[nodiscard]] std::vector<Forecast> forecasts(const std::vector<int>& rank_counts) const;
  /// Describes, for the user, where the costs behind those forecasts come from.
  [[nodiscard]] std::string basis(const std::vector<int>& rank_counts) const;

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
