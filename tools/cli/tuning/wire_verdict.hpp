#pragma once

#include <string>
#include <vector>

#include "tools/cli/common/report_json.hpp"
#include "tools/cli/tuning/cluster.hpp"

namespace gradsync::cli {

/// Whether a narrower wire type would shorten the predicted step.
struct WireVerdict {
  /// The type, as `--wire-dtype` spells it.
  std::string wire;
  /// The share of the step that it saves, which may be negative.
  double saving = 0;
  /// Why it would not pay, or empty if it would.
  std::string objection{};
};

/// Judges the wire type that the options name if it is narrower than f32, and otherwise both bf16 and int8.
std::vector<WireVerdict> judge_wires(const Trace& trace, const Cluster& cluster, int ranks);

Json wires_json(const std::vector<WireVerdict>& verdicts);

}  // namespace gradsync::cli
