#include "tools/cli/replay/schedule.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {

Schedule::Schedule(const Trace& trace, int ranks) : ranks_(ranks) {
  for (const TracePass& pass : trace.passes) {
    recorded_ranks_ = std::max(recorded_ranks_, pass.rank ? *pass.rank + 1 : ranks);
  }
  for (auto first = trace.passes.begin(); first != trace.passes.end();) {
    const auto last =
        std::find_if(first, trace.passes.end(), [&](const TracePass& p) { return p.step != first->step; });
    // Skip steps that were recorded only by ranks beyond this world size.
    if (first->rank.value_or(0) < ranks) steps_.emplace_back(first, last);
    first = last;
  }
  if (!trace.step_agreement) {
    for (const auto lines : steps_) check_ranks_agree_on_sync(lines);
  }

  for (int rank = 0; rank < std::min(ranks, recorded_ranks_); ++rank) {
    Ends ends{0};
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      if (const TracePass* pass = find(steps_[index], rank); pass != nullptr && pass->sync) ends.push_back(index + 1);
    }
    reductions_ = std::max(reductions_, ends.size() - 1);
    ends_.push_back(rank > 0 && ends == *ends_.back() ? ends_.back() : std::make_shared<const Ends>(std::move(ends)));
  }
  if (reductions_ == 0) {
    throw BadInput(fmt::format("{}: the trace has no synchronised pass for these ranks, so there is nothing to reduce",
                               trace.passes.empty() ? "after the header" : trace.passes.back().origin));
  }
  if (std::ranges::none_of(trace.parameters, &Parameter::sparse_rows)) return;
  for (int rank = 0; rank < std::min(ranks, recorded_ranks_); ++rank) check_sparse_rows(trace.parameters, rank);
}

void Schedule::check_sparse_rows(const std::vector<Parameter>& parameters, int rank) const {
  std::map<ParameterId, std::size_t> given;
  for (const ScheduledPass& scheduled : passes_of_steps(0, steps_.size(), rank)) {
    for (const TraceFiring& firing : scheduled.pass->ready) {
      const Parameter& parameter = parameters[firing.parameter];
      if (firing.row_count == 0) continue;
      given[firing.parameter] += firing.row_count;
      if (given[firing.parameter] <= parameter.sparse_rows) continue;
      throw BadInput(
          fmt::format(R"({}: {:?} has {} rows since the last synchronised pass, but its "sparse_rows" is {})",
                      scheduled.pass->origin, parameter.name, given[firing.parameter], parameter.sparse_rows));
    }
    if (scheduled.pass->sync) given.clear();
  }
}

void Schedule::check_ranks_agree_on_sync(std::span<const TracePass> lines) const {
  const TracePass* first = find(lines, 0);
  for (int rank = 0; rank < std::min(ranks_, recorded_ranks_); ++rank) {
    const TracePass* own = find(lines, rank);
    if (own == nullptr) {
      throw BadInput(
          fmt::format("{}: rank {} has no line for step {}; a rank may run out of data only with step_agreement",
                      lines[0].origin, rank, lines[0].step));
    }
    if (own->sync != first->sync) {
      throw BadInput(fmt::format("{}: rank {} and rank 0 differ in \"sync\" at step {}", own->origin, rank, own->step));
    }
  }
}

const TracePass* Schedule::find(std::span<const TracePass> lines, int rank) const {
  const std::optional recorded = rank % recorded_ranks_;
  const auto own = std::ranges::lower_bound(lines, recorded, {}, &TracePass::rank);
  if (own != lines.end() && own->rank == recorded) return &*own;
  return lines[0].rank ? nullptr : lines.data();
}

std::vector<ScheduledPass> Schedule::passes_of_steps(std::size_t first, std::size_t last, int rank) const {
  const auto span = static_cast<std::uint64_t>(steps_.back()[0].step - steps_.front()[0].step) + 1;
  std::vector<ScheduledPass> found;
  for (std::size_t index = first; index < last; ++index) {
    if (const TracePass* pass = find(steps_[index % steps_.size()], rank)) {
      found.push_back({pass, static_cast<std::uint64_t>(pass->step) + (index / steps_.size() * span)});
    }
  }
  return found;
}

std::vector<ScheduledPass> Schedule::window(std::size_t reduction, int rank) const {
  const Ends& ends = ends_of(rank);
  const std::size_t index = reduction % reductions_;
  const std::size_t start = reduction / reductions_ * steps_.size();
  if (index + 1 >= ends.size()) return {};
  const std::size_t left_over = index == 0 && start > 0 ? steps_.size() - ends.back() : 0;
  return passes_of_steps(start + ends[index] - left_over, start + ends[index + 1], rank);
}

std::vector<ScheduledPass> Schedule::trailing_passes(int rank) const {
  return passes_of_steps(ends_of(rank).back(), steps_.size(), rank);
}

}  // namespace gradsync::cli
