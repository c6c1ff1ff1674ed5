#include "reducer/trace/align.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>

#include "reducer/files/limits.hpp"

namespace gradsync::detail {
namespace {

using PassesByRank = std::map<int, std::deque<TracePass>>;

/// The number of passes up to and including the next synchronised one (a window), or 0 if none is left.
std::size_t next_window_length(const std::deque<TracePass>& passes) {
  const auto last = std::ranges::find(passes, true, &TracePass::sync);
  return last == passes.end() ? 0 : static_cast<std::size_t>(last - passes.begin()) + 1;
}

/// Moves each rank's next window to `to`, padding shorter ones at the front. Returns false if a rank has none.
bool move_window(PassesByRank& from, std::vector<TracePass>& to) {
  std::vector<std::size_t> lengths;
  for (const auto& [rank, passes] : from) lengths.push_back(next_window_length(passes));
  if (std::ranges::min(lengths) == 0) return false;
  const std::size_t longest = std::ranges::max(lengths);
  if (to.size() + (longest * from.size()) > limits::kPasses) {
    throw FileError(fmt::format("{}: with the ranks aligned there are more passes than the limit of {}",
                                from.begin()->second.front().origin, limits::kPasses));
  }
  for (std::size_t left = longest; left > 0; --left) {
    const auto step = static_cast<std::int64_t>(to.size() / from.size());
    auto length = lengths.begin();
    for (auto& [rank, passes] : from) {
      if (*length++ < left) {
        to.push_back({.step = step, .rank = rank, .sync = false, .origin = passes.front().origin});
        continue;
      }
      to.emplace_back(std::move(passes.front())).step = step;
      passes.pop_front();
    }
  }
  return true;
}

}  // namespace

void align_ranks(Trace& trace) {
  if (trace.passes.empty()) return;
  PassesByRank by_rank;
  for (TracePass& pass : trace.passes) {
    if (!pass.rank) throw FileError(pass.origin + R"(: "rank" is missing, which "numbering": "by-rank" needs)");
    by_rank[*pass.rank].push_back(std::move(pass));
  }
  trace.passes.clear();
  while (move_window(by_rank, trace.passes)) {
  }
  const auto ahead = std::ranges::find_if(by_rank, [](const auto& entry) { return !entry.second.empty(); });
  if (ahead == by_rank.end()) return;
  const std::string& place = ahead->second.front().origin;
  trace.warnings.push_back(place + ": not every rank finished this step, so the recording ends before it");
}

}  // namespace gradsync::detail
