#include "tools/cli/bench/table.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "tools/cli/common/report_json.hpp"

namespace gradsync::cli {
namespace {

constexpr std::string_view kColumns =
    "{:<14} {:>11} {:>10} {:>5} {:>10} {:>6} {:>7} {:>7} {:>6} |{:>10} {:>6} {:>7} {:>8}\n";

double spread_of(const Runs& runs) {
  const auto [fastest, slowest] = std::ranges::minmax(runs);
  return (slowest - fastest) / median(runs);
}

double gigabytes_per_second(const Row& row, const Runs& runs) {
  return static_cast<double>(row.size_bytes) / median(runs) / 1e3;
}

/// The median ratio of runs that were adjacent in time, so that drift in the machine's speed favours neither side.
double speedup_of(const Row& row) {
  Runs ratios(row.ours.size());
  std::ranges::transform(row.theirs, row.ours, ratios.begin(), std::divides());
  return median(ratios);
}

void print_row(const Row& row) {
  const auto cells = [&](const Runs& runs) -> std::array<std::string, 4> {
    if (runs.empty()) return {"-", "-", "-", "-"};
    const double bandwidth = gigabytes_per_second(row, runs);
    const auto rate = [&](double value) { return row.size_bytes == 0 ? "-" : fmt::format("{:.2f}", value); };
    return {fmt::format("{:.{}f}", median(runs), median(runs) < 1 ? 3 : 2),
            fmt::format("{:.0f}%", 100 * spread_of(runs)), rate(bandwidth), rate(bandwidth * row.bus_factor)};
  };
  const auto ours = cells(row.ours);
  const auto theirs = cells(row.theirs);
  fmt::print(kColumns, row.what, row.size_bytes, row.count, name_of(row.dtype), ours[0], ours[1], ours[2], ours[3],
             row.wrong, theirs[0], theirs[1], theirs[3],
             row.theirs.empty() ? "-" : fmt::format("{:.2f}x", speedup_of(row)));
}

Json times_of(const Row& row, const Runs& runs) {
  const double bandwidth = gigabytes_per_second(row, runs);
  return {{"time_us", median(runs)},
          {"spread", spread_of(runs)},
          {"algbw", bandwidth},
          {"busbw", bandwidth * row.bus_factor},
          {"runs_us", runs}};
}

}  // namespace

Table::Table(const BenchOptions& options, const ProcessGroup& group, int hosts)
    : options_(options),
      group_(group),
      hosts_(hosts),
      prints_rows_(group.rank() == 0 && !options.json),
      progress_(group.rank() == 0 && options.json) {
  if (!prints_rows_) return;
  fmt::print("# {} on {} over {}. Medians of {} of {}, on the slowest rank.\n",
             counted(static_cast<std::uint64_t>(group.size()), "rank"),
             counted(static_cast<std::uint64_t>(hosts), "host"), title_of_backend(group.backend()),
             counted(options.runs, "alternating run"), counted(options.iterations, "iteration"));
  flush_report();
}

void Table::add(Row row) {
  if (prints_rows_) {
    if (rows_.empty() || rows_.back().peer != row.peer) {
      fmt::print("#\n#{:>82} |{}\n", "gradsync", row.peer.empty() ? "" : " " + row.peer);
      fmt::print(kColumns, "#", "size", "count", "type", "time", "spread", "algbw", "busbw", "wrong", "time", "spread",
                 "busbw", "speedup");
      fmt::print(kColumns, "#", "(B)", "(elements)", "", "(us)", "", "(GB/s)", "(GB/s)", "", "(us)", "", "(GB/s)", "");
    }
    print_row(row);
    flush_report();
  }
  progress_.show(fmt::format("timed {} of {}", row.what, format_bytes(static_cast<double>(row.size_bytes))));
  rows_.push_back(std::move(row));
}

bool Table::finish() const {
  std::uint64_t wrong = 0;
  for (const Row& row : rows_) wrong += row.wrong;
  if (prints_rows_) fmt::print("#\n# {}: {} wrong\n", wrong == 0 ? "RIGHT" : "WRONG", counted(wrong, "element"));
  progress_.show("");
  if (options_.json && group_.rank() == 0) print_json(wrong);
  flush_report();
  return wrong == 0;
}

void Table::print_json(std::uint64_t wrong) const {
  Json rows = Json::array();
  for (const Row& row : rows_) {
    Json entry{{"what", row.what},
               {"size_bytes", row.size_bytes},
               {"count", row.count},
               {"dtype", name_of(row.dtype)},
               {"wrong", row.wrong}};
    entry.update(times_of(row, row.ours));
    entry["peer"] = nullptr;
    if (!row.theirs.empty()) {
      entry["peer"] = {{"name", row.peer}, {"speedup", speedup_of(row)}};
      entry["peer"].update(times_of(row, row.theirs));
    }
    rows.push_back(entry);
  }
  const Json report{{"format", "gradsync-bench"},
                    {"version", 1},
                    {"mode", kBenchModeNames.at(static_cast<std::size_t>(options_.mode))},
                    {"backend", group_.backend()},
                    {"ranks", group_.size()},
                    {"hosts", hosts_},
                    {"iterations", options_.iterations},
                    {"wrong", wrong},
                    {"rows", rows}};
  print_report(report);
}

}  // namespace gradsync::cli
