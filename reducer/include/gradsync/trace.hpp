// Gradient traces, as docs/traces.md describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/error.hpp>
#include <gradsync/parameter.hpp>

namespace gradsync {

/// One call of a parameter's hook.
struct TraceFiring {
  ParameterId parameter = 0;
  /// Since backward began.
  double at_us = 0;
  /// What was added to the gradient, repeated to fill it. Empty if that was not recorded.
  std::vector<double> values{};
};

/// One backward pass on one rank.
struct TracePass {
  std::int64_t step = 0;
  /// Without one, the pass is that of every rank that has none of its own for this step.
  std::optional<int> rank{};
  bool sync = true;
  double forward_us = 0;
  double backward_us = 0;
  std::vector<TraceFiring> ready{};
  /// These two count only with `Trace::step_agreement`.
  double weight = 1;
  bool abandon = false;
  /// Where it was read: `file:line`.
  std::string origin{};
};

struct Trace {
  std::string name{};
  std::string source{};
  std::vector<Parameter> parameters{};
  bool find_unused_parameters = false;
  bool step_agreement = false;
  /// By step and then by rank, with a pass that has no rank first.
  std::vector<TracePass> passes{};
  /// What was passed over, such as a last line cut short.
  std::vector<std::string> warnings{};
};

/// Reads one recording from one or more files, gzipped or not, whose headers agree. Throws `FileError`.
GRADSYNC_API Trace read_trace(const std::vector<std::string>& paths);

}  // namespace gradsync
