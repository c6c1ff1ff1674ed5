#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// A pass as a rank plays it.
struct Turn {
  const TracePass* pass = nullptr;
  /// The trace's step number, which keeps counting upwards in later cycles.
  std::uint64_t step_number = 0;
};

/// What each rank plays for each reduction. The reductions go on without end, cycling through the trace.
class Schedule {
 public:
  /// Throws `BadInput` if the trace cannot be played by this many ranks. The trace must outlive the schedule.
  Schedule(const Trace& trace, int ranks);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] std::size_t reductions_per_cycle() const { return reductions_; }

  /// The accumulating passes, then the synchronised one. Empty if the rank has run out of data.
  [[nodiscard]] std::vector<Turn> window(std::size_t reduction, int rank) const;
  /// The accumulating passes that the first cycle ends with.
  [[nodiscard]] std::vector<Turn> leftovers(int rank) const;

 private:
  using Ends = std::vector<std::size_t>;

  [[nodiscard]] const TracePass* find(std::span<const TracePass> lines, int rank) const;
  void check_ranks_in_step(std::span<const TracePass> lines) const;
  [[nodiscard]] const Ends& ends_of(int rank) const { return *ends_[static_cast<std::size_t>(rank % recorded_ranks_)]; }
  /// The passes of the steps [first, last), which count on through the cycles.
  [[nodiscard]] std::vector<Turn> turns(std::size_t first, std::size_t last, int rank) const;

  int ranks_;
  /// Rank r plays the lines of rank r modulo this.
  int recorded_ranks_ = 0;
  /// The lines of each step.
  std::vector<std::span<const TracePass>> steps_;
  /// By recorded rank: 0, and then one past each step at which it synchronises. Neighbours that are alike share theirs.
  std::vector<std::shared_ptr<const Ends>> ends_;
  std::size_t reductions_ = 0;
};

}  // namespace gradsync::cli
