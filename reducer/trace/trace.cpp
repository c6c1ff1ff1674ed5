// `read_trace`: merges the lines of one or more trace files into one `Trace`.
#include <gradsync/trace.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <new>
#include <tuple>

#include "comm/base/reject.hpp"
#include "reducer/files/json.hpp"
#include "reducer/files/limits.hpp"
#include "reducer/files/line_reader.hpp"
#include "reducer/trace/align.hpp"
#include "reducer/trace/parse.hpp"

namespace gradsync {
namespace {

using detail::reject;

void check_same_header(const Trace& first, const Trace& other, const std::string& first_path) {
  const auto fields = [](const Parameter& p) { return std::tie(p.name, p.shape, p.dtype, p.hooks); };
  const auto [mine, theirs] = std::ranges::mismatch(other.parameters, first.parameters, {}, fields, fields);
  if (mine != other.parameters.end() || theirs != first.parameters.end()) {
    reject("the header differs from that of {} at parameter {:?}", first_path,
           (mine != other.parameters.end() ? mine : theirs)->name);
  }
  if (other.find_unused_parameters != first.find_unused_parameters || other.step_agreement != first.step_agreement) {
    reject("the header differs from that of {} in find_unused_parameters or step_agreement", first_path);
  }
}

void read_passes(detail::LineReader& reader, Trace& trace) {
  while (reader.next()) {
    if (trace.passes.size() == detail::limits::kPasses) {
      reject("there are more passes than the limit of {}", detail::limits::kPasses);
    }
    try {
      trace.passes.push_back(detail::parse_pass(reader.line(), trace.parameters.size()));
    } catch (const detail::json::CutShort&) {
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

}  // namespace

Trace read_trace(const std::vector<std::string>& paths) {
  if (paths.empty()) reject("read_trace: no file was given");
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
        check_same_header(trace, header, paths[0]);
      }
      read_passes(reader, trace);
    } catch (const FileError&) {
      throw;
    } catch (const Error& error) {
      throw FileError(fmt::format("{}: {}", reader.place(), error.what()));
    } catch (const std::bad_alloc&) {
      trace = {};
      throw FileError(reader.place() + ": there is not enough memory to read this trace");
    }
  }
  sort_passes(trace.passes);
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
