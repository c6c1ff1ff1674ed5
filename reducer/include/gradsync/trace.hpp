// Reads gradient traces. docs/traces.md describes the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/error.hpp>
#include <gradsync/parameter.hpp>

namespace gradsync {

/// One call of `mark_ready`.
struct TraceFiring {
  ParameterId parameter = 0;
  double at_us = 0;              ///< The time since backward began.
  std::vector<double> values{};  ///< What was added to the gradient, repeated to fill it, if that was recorded.
  std::size_t row_count = 0;     ///< How many rows were added to a sparse gradient. The `values` then fill those rows.
  std::vector<std::int64_t> rows{};  ///< Their numbers, if those were recorded.
};

/// One backward pass on one rank.
struct TracePass {
  std::int64_t step = 0;
  /// The rank that made the pass. Without one, it stands for every rank that has no pass of its own in this step.
  std::optional<int> rank{};
  bool sync = true;
  double forward_us = 0;
  double backward_us = 0;
  std::vector<TraceFiring> ready{};
  double weight = 1;     ///< This matters only with `Trace::step_agreement`.
  bool abandon = false;  ///< This matters only with `Trace::step_agreement`.
  std::string origin{};  ///< Where the pass was read, as `file:line`.
};

/// A recording of a run's backward passes.
struct Trace {
  std::string name{};
  std::string source{};
  std::vector<Parameter> parameters{};
  bool find_unused_parameters = false;
  bool step_agreement = false;
  /// The passes, sorted by step and then by rank. A pass that has no rank comes first.
  std::vector<TracePass> passes{};
  /// Describes anything that was skipped, such as a truncated last line.
  std::vector<std::string> warnings{};
};

/// Reads one recording from one or more files, gzipped or not, whose headers agree. Throws `FileError`.
GRADSYNC_API Trace read_trace(const std::vector<std::string>& paths);

}  // namespace gradsync
