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

/// The machines that predictions are for. Where nothing is known of a link that is needed, a typical one is assumed,
/// and `basis` says so.
class Cluster {
 public:
  /// Takes links from the options' files and figures, over those of `known`.
  Cluster(const PlanningOptions& options, const Trace& trace, CostModel known = {});

  [[nodiscard]] const CostModel& known() const { return known_; }
  [[nodiscard]] Scenario scenario(int ranks) const;
  /// The links that so many ranks use.
  [[nodiscard]] CostModel model(int ranks) const;
  /// Those of the options, or else `otherwise`.
  [[nodiscard]] std::vector<int> rank_counts(std::vector<int> otherwise) const;

  [[nodiscard]] Forecast forecast(int ranks) const;
  [[nodiscard]] std::vector<Forecast> forecasts(const std::vector<int>& rank_counts) const;
  /// What those are made from, in words.
  [[nodiscard]] std::string basis(const std::vector<int>& rank_counts) const;

 private:
  const PlanningOptions& options_;
  const Trace& trace_;
  CostModel known_;
  Scenario scenario_;
};

/// 2, 4, and so on up to 16,384.
std::vector<int> doubling_ranks();

/// Times allreduce among up to `ranks` ranks of this machine.
CostModel measure_this_machine(int ranks);

}  // namespace gradsync::cli
