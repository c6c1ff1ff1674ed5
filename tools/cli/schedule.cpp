#include "tools/cli/schedule.hpp"

#include <algorithm>

#include "tools/cli/status.hpp"

namespace gradsync::cli {

Schedule::Schedule(const Trace& trace, int ranks) : ranks_(ranks) {
  for (const TracePass& pass : trace.passes) {
    recorded_ranks_ = std::max(recorded_ranks_, pass.rank ? *pass.rank + 1 : ranks);
  }
  for (auto first = trace.passes.begin(); first != trace.passes.end();) {
    const auto last =
        std::find_if(first, trace.passes.end(), [&](const TracePass& p) { return p.step != first->step; });
    add_step({first, last});
    first = last;
  }
  if (synchronised_ == 0) {
    throw BadInput(fmt::format("{}: the trace has no synchronised pass for these ranks, so there is nothing to reduce",
                               trace.passes.empty() ? "after the header" : trace.passes.back().origin));
  }
}

void Schedule::add_step(std::span<const TracePass> lines) {
  // A step that only ranks beyond ours recorded is not ours to play.
  if (lines[0].rank.value_or(0) >= ranks_) return;
  const TracePass* first = find(lines, 0);
  for (int rank = 0; rank < std::min(ranks_, recorded_ranks_); ++rank) {
    const TracePass* own = find(lines, rank);
    if (own == nullptr) {
      throw BadInput(fmt::format("{}: rank {} has no line for step {}", lines[0].origin, rank, lines[0].step));
    }
    if (own->sync != first->sync) {
      throw BadInput(fmt::format("{}: rank {} and rank 0 differ in \"sync\" at step {}", own->origin, rank, own->step));
    }
  }
  steps_.push_back(lines);
  if (pass(steps_.size() - 1, 0).sync) ++synchronised_;
}

const TracePass* Schedule::find(std::span<const TracePass> lines, int rank) const {
  const std::optional recorded = rank % recorded_ranks_;
  const auto own = std::ranges::lower_bound(lines, recorded, {}, &TracePass::rank);
  if (own != lines.end() && own->rank == recorded) return &*own;
  return lines[0].rank ? nullptr : lines.data();
}

const TracePass& Schedule::pass(std::size_t turn, int rank) const { return *find(steps_[turn % steps_.size()], rank); }

std::uint64_t Schedule::step_number(std::size_t turn) const {
  const auto span = static_cast<std::uint64_t>(steps_.back()[0].step - steps_.front()[0].step) + 1;
  return static_cast<std::uint64_t>(steps_[turn % steps_.size()][0].step) + (turn / steps_.size() * span);
}

}  // namespace gradsync::cli
