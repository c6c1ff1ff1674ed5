// Which passes can be captured in a CUDA graph: those in which the host decides nothing that a replay would need.
#include "comm/base/reject.hpp"
#include "reducer/step/step_runner.hpp"

namespace gradsync::detail {

bool ReducerCore::check_capture(bool sync, Stream stream) const {
  if (!backend_->captures("begin", stream)) return false;
  for (const auto& [set, option] : {std::pair{options_.find_unused_parameters, "find_unused_parameters"},
                                    {options_.step_agreement, "step_agreement"},
                                    {options_.record_timings, "record_timings"}}) {
    if (set)
      reject("begin: a pass cannot be captured in a CUDA graph with {}, which needs the host in every step", option);
  }
  if (sync && !warmed_up_) {
    reject(
        "begin: a step cannot be captured in a CUDA graph until one has run with the final plan; run two steps first");
  }
  return true;
}

void ReducerCore::require_same_capture(const char* call, Stream stream) const {
  if (!on_device_ || backend_->captures(call, stream) == pass_.captured) return;
  reject(
      "{}: the stream is {}being captured in a CUDA graph, but this pass began {} one; capture from `begin` to "
      "`finish`",
      call, pass_.captured ? "not " : "", pass_.captured ? "inside" : "outside");
}

}  // namespace gradsync::detail
