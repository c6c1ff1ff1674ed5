#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// Which pass each rank plays at each turn. The turns go on without end, cycling through the trace's steps.
class Schedule {
 public:
  /// Throws `BadInput` if the trace cannot be played by this many ranks. The trace must outlive the schedule.
  Schedule(const Trace& trace, int ranks);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] std::size_t turns_per_cycle() const { return steps_.size(); }
  [[nodiscard]] std::size_t synchronised_per_cycle() const { return synchronised_; }

  [[nodiscard]] const TracePass& pass(std::size_t turn, int rank) const;
  /// The trace's step number, which keeps counting upwards in later cycles.
  [[nodiscard]] std::uint64_t step_number(std::size_t turn) const;

 private:
  [[nodiscard]] const TracePass* find(std::span<const TracePass> lines, int rank) const;
  void add_step(std::span<const TracePass> lines);

  int ranks_;
  /// Rank r plays the lines of rank r modulo this.
  int recorded_ranks_ = 0;
  /// The lines of each step.
  std::vector<std::span<const TracePass>> steps_;
  std::size_t synchronised_ = 0;
};

}  // namespace gradsync::cli
