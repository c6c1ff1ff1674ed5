// `read_trace`: merges the lines of one or more trace files into one `Trace`.
#include <gradsync/trace.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <new>
#include <tuple>

#include "comm/base/reject.hpp"
#include "reducer/files/json.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/files/line_reader.hpp"
#include "reducer/trace/parse.hpp"

namespace gradsync {
namespace detail {
namespace {

void check_same_header(const Trace& first, const Trace& other, const std::string& first_path) {
  const auto fields = [](const Parameter& p) { return std::tie(p.name, p.shape, p.dtype, p.hooks, p.sparse_rows); };
  const auto [mine, theirs] = std::ranges::mismatch(other.parameters, first.parameters, {}, fields, fields);
  if (mine != other.parameters.end() || theirs != first.parameters.end()) {
    reject("the header differs from that of {} at parameter {:?}", first_path,
           (mine != other.parameters.end() ? mine : theirs)->name);
  }
  if (other.find_unused_parameters != first.find_unused_parameters || other.step_agreement != first.step_agreement) {
    reject("the header differs from that of {} in find_unused_parameters or step_agreement", first_path);
  }
}

void read_passes(LineReader& reader, Trace& trace) {
  while (reader.next()) {
    if (trace.passes.size() == limits::kPasses) {
      reject("there are more passes than the limit of {}", limits::kPasses);
    }
    try {
      trace.passes.push_back(parse_pass(reader.line(), trace.parameters));
    } catch (const json::CutShort&) {
      if (!reader.unterminated()) throw;
      trace.warnings.push_back(reader.place() + ": the last line is cut short, and was left out");
      return;
    }
    trace.passes.back().origin = reader.place();
  }
  if (reader.gzip_cut_short()) trace.warnings.push_back(reader.place() + ": the gzip data is cut short here");
}

void sort_passes(std::vector<TracePass>& passes) {
  const auto key = [](const TracePass& pass) { return std::tie(pass.step, pass.rank); };
  std::ranges::stable_sort(passes, {}, key);
  if (const auto duplicate = std::ranges::adjacent_find(passes, {}, key); duplicate != passes.end()) {
    throw FileError(
        fmt::format("{}: step {} {} was given already, at {}", duplicate[1].origin, duplicate->step,
                    duplicate->rank ? fmt::format("of rank {}", duplicate->rank.value_or(0)) : "without a rank",
                    duplicate->origin));
  }
}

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

/// Renumbers sorted passes that each rank has numbered by itself, so that the ranks' synchronised passes coincide. A
/// rank that accumulated less than another is given empty passes, and steps that not all ranks have are left out.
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

}  // namespace
}  // namespace detail

Trace read_trace(const std::vector<std::string>& paths) {
  if (paths.empty()) detail::reject("read_trace: no file was given");
  Trace trace;
  bool numbered_by_rank = true;
  std::size_t budget_bytes = detail::limits::kTotalBytes;
  for (const std::string& path : paths) {
    detail::LineReader reader(path, budget_bytes);
    try {
      if (!reader.next()) throw FileError(path + ":1: the file is empty");
      auto [header, by_rank] = detail::parse_header(reader.line());
      numbered_by_rank = numbered_by_rank && by_rank;
      if (&path == paths.data()) {
        trace = std::move(header);
      } else {
        detail::check_same_header(trace, header, paths[0]);
      }
      detail::read_passes(reader, trace);
    } catch (const FileError&) {
      throw;
    } catch (const Error& error) {
      throw FileError(fmt::format("{}: {}", reader.place(), error.what()));
    } catch (const std::bad_alloc&) {
      trace = {};
      throw FileError(reader.place() + ": there is not enough memory to read this trace");
    }
  }
  detail::sort_passes(trace.passes);
  if (numbered_by_rank) detail::align_ranks(trace);
  const auto ignored = std::ranges::find_if(trace.passes, [&](const TracePass& pass) {
    return (pass.abandon || pass.weight != 1) && !(trace.step_agreement && pass.sync);
  });
  if (ignored != trace.passes.end()) {
    trace.warnings.push_back(ignored->origin +
                             R"(: "weight" and "abandon" count only with step_agreement and on a synchronised pass)");
  }
  return trace;
}

}  // namespace gradsync
