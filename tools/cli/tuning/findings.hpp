#pragma once

#include <map>
#include <optional>
#include <vector>

#include <gradsync/planning.hpp>

namespace gradsync::cli {

/// What can be read from a trace alone.
struct Findings {
  struct Share {
    std::size_t parameters = 0;
    std::size_t size_bytes = 0;
  };
  struct LateRank {
    int rank = 0;
    /// The steps that it ends last, and by how much after the median rank in the median one.
    std::size_t steps = 0;
    double by_us = 0;
  };

  std::map<DType, Share> by_dtype{};
  std::size_t steps = 0;
  std::size_t recorded_ranks = 1;
  std::size_t accumulating_passes = 0;
  /// Medians of the synchronised passes.
  double forward_us = 0;
  double backward_us = 0;

  /// Synchronised passes; those of them whose hooks come in another order than in the rank's first; and those whose
  /// order differs from that of the step's first rank. Gradients that a pass leaves out make no difference.
  std::size_t passes = 0;
  std::size_t reordered_across_steps = 0;
  std::size_t reordered_across_ranks = 0;

  std::vector<ParameterId> never_used{};
  std::vector<ParameterId> sometimes_unused{};
  /// If one rank ends last in most steps.
  std::optional<LateRank> late_rank{};
};

std::size_t recorded_ranks(const Trace& trace);

Findings examine(const Trace& trace);

}  // namespace gradsync::cli
