#pragma once

#include <map>
#include <optional>
#include <vector>

#include <gradsync/planning.hpp>

namespace gradsync::cli {

/// Facts about a trace that need no cost model.
struct Findings {
  struct Share {
    std::size_t parameters = 0;
    std::size_t size_bytes = 0;
  };
  struct Straggler {
    int rank = 0;
    /// The number of steps in which it finishes last, and its median delay behind the median rank in those steps.
    std::size_t steps = 0;
    double by_us = 0;
  };

  std::map<DType, Share> by_dtype{};
  std::size_t steps = 0;
  std::size_t recorded_ranks = 1;
  std::size_t accumulating_passes = 0;
  /// Medians over the synchronised passes.
  double forward_us = 0;
  double backward_us = 0;

  /// The number of synchronised passes, and how many of them have another hook order than the same rank's first pass,
  /// or than the first rank in the same step. Unused parameters are ignored when orders are compared.
  std::size_t passes = 0;
  std::size_t reordered_across_steps = 0;
  std::size_t reordered_across_ranks = 0;

  std::vector<ParameterId> never_used{};
  std::vector<ParameterId> sometimes_unused{};
  /// Set if the same rank finishes last in more than half of the steps.
  std::optional<Straggler> straggler{};
};

std::size_t recorded_ranks(const Trace& trace);

Findings examine(const Trace& trace);

}  // namespace gradsync::cli
