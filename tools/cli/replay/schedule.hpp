#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

/// A pass of the trace, with the step number under which it is played.
struct ScheduledPass {
  const TracePass* pass = nullptr;
  /// The trace's step number, which keeps counting upwards in later cycles.
  std::uint64_t step_number = 0;
};

/// Decides which passes each rank plays for each reduction, that is, each synchronised step. The trace repeats in
/// cycles, so there is no last reduction.
class Schedule {
 public:
  /// Throws `BadInput` if the trace cannot be played by this many ranks. The trace must outlive the schedule.
  Schedule(const Trace& trace, int ranks);

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] std::size_t reductions_per_cycle() const { return reductions_; }

  /// The gradient accumulation passes and the synchronised pass of one reduction. Empty if the rank is out of data.
  [[nodiscard]] std::vector<ScheduledPass> window(std::size_t reduction, int rank) const;
  /// The accumulation passes that follow the rank's last synchronised pass in the trace.
  [[nodiscard]] std::vector<ScheduledPass> trailing_passes(int rank) const;

 private:
  using Ends = std::vector<std::size_t>;

  [[nodiscard]] const TracePass* find(std::span<const TracePass> lines, int rank) const;
  void check_sparse_rows(const std::vector<Parameter>& parameters, int rank) const;
  void check_ranks_agree_on_sync(std::span<const TracePass> lines) const;
  [[nodiscard]] const Ends& ends_of(int rank) const { return *ends_[static_cast<std::size_t>(rank % recorded_ranks_)]; }
  /// The rank's passes in the steps [first, last). The indices keep counting through later cycles.
  [[nodiscard]] std::vector<ScheduledPass> passes_of_steps(std::size_t first, std::size_t last, int rank) const;

  int ranks_;
  /// Rank r plays the lines of rank r modulo this.
  int recorded_ranks_ = 0;
  /// The trace lines of each step.
  std::vector<std::span<const TracePass>> steps_;
  /// For each recorded rank: 0, then the index after each step at which it synchronises. Equal lists of neighbouring
  /// ranks are shared.
  std::vector<std::shared_ptr<const Ends>> ends_;
  std::size_t reductions_ = 0;
};

}  // namespace gradsync::cli
