#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <vector>

#include <gradsync/planning.hpp>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

struct MeasuredStep {
  std::uint64_t number = 0;
  Plan plan{};
  std::vector<RankTimeline> ranks{};
};

/// Keeps the timings of a replay's last steps, for `--timeline` and `--report`.
class StepLog {
 public:
  void record(std::uint64_t number, Plan plan, std::chrono::steady_clock::time_point began, StepStatistics statistics);

  /// A collective call that returns all ranks' steps on one clock, starting at 0. Ranks on one machine share a clock
  /// already. Different machines are aligned by the time at which they leave a barrier.
  [[nodiscard]] std::vector<MeasuredStep> gather(const ProcessGroup& group, const Memory& memory) const;

 private:
  /// Each step has only this rank's timeline.
  std::deque<MeasuredStep> steps_;
};

}  // namespace gradsync::cli
