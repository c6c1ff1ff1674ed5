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

/// The last steps of a replay, for pictures of it.
class StepLog {
 public:
  void note(std::uint64_t number, Plan plan, std::chrono::steady_clock::time_point began, StepStatistics statistics);

  /// Collective. All ranks' steps, on a clock that starts with the first of them. Ranks of one machine share a clock
  /// anyway; those of different ones are aligned by when they leave a barrier.
  [[nodiscard]] std::vector<MeasuredStep> gather(const ProcessGroup& group, const Memory& memory) const;

 private:
  /// With this rank alone.
  std::deque<MeasuredStep> steps_;
};

}  // namespace gradsync::cli
