// Which passes can be captured in a CUDA graph: those in which the host decides nothing that a replay would need.
#pragma once

#include <gradsync/reducer.hpp>

#include "comm/base/reject.hpp"
#include "comm/group/submit.hpp"

namespace gradsync::detail {

/// Returns whether a pass that begins on `stream` is captured, and rejects one that cannot be. `needs_warm_up` says
/// that the pass is synchronised, and that no step has run with the final plan yet.
inline bool check_capture(const Backend& backend, const ReducerOptions& options, Stream stream, bool needs_warm_up) {
  if (!captures(backend, "begin", stream)) return false;
  for (const auto& [set, option] : {std::pair{options.find_unused_parameters, "find_unused_parameters"},
                                    {options.step_agreement, "step_agreement"},
                                    {options.record_timings, "record_timings"}}) {
    if (set)
      reject("begin: a pass cannot be captured in a CUDA graph with {}, which needs the host in every step", option);
  }
  if (needs_warm_up) {
    reject(
        "begin: a step cannot be captured in a CUDA graph until one has run with the final plan; run two steps first");
  }
  return true;
}

/// Rejects `call` unless `stream` is being captured exactly if the pass is.
inline void require_same_capture(const Backend& backend, const char* call, Stream stream, bool pass_captured) {
  if (captures(backend, call, stream) == pass_captured) return;
  reject(
      "{}: the stream is {}being captured in a CUDA graph, but this pass began {} one; capture from `begin` to "
      "`finish`",
      call, pass_captured ? "not " : "", pass_captured ? "inside" : "outside");
}

}  // namespace gradsync::detail
