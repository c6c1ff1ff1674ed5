// Divides a log's tables into runs, and picks out those that are allreduces.
#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {
namespace {

constexpr std::size_t kMaxRuns = 1000;

using Rows = std::vector<const Row*>;

struct Run {
  std::string place;
  CheckedRows checked;
  std::shared_ptr<const Placement> placement;
  bool has_cpu_times = false;
};

/// A new run begins where the type or the operation changes, or the sizes start again. Where two programs have printed
/// at once, the second row of each size belongs to a second run.
std::vector<Rows> split_into_runs(const Table& table) {
  std::vector<Rows> runs;
  std::size_t first = 0;
  std::map<double, std::size_t> seen;
  const Row* last = nullptr;
  for (const Row& row : table.rows) {
    if (row.size_bytes == 0 || row.op.empty()) continue;
    if (last != nullptr && (row.type != last->type || row.op != last->op ||
                            (row.size_bytes < last->size_bytes && runs[first][0]->size_bytes < last->size_bytes))) {
      first = runs.size();
      seen.clear();
    }
    const std::size_t index = first + seen[row.size_bytes]++;
    if (index == runs.size()) runs.emplace_back();
    runs[index].push_back(last = &row);
  }
  return runs;
}

/// `-d all` and `-o all` repeat a run for each type and operation. Of those, the sum of floats is the nearest to
/// averaging gradients, or else the first.
void keep_one_variant(std::vector<Rows>& runs) {
  const auto preference = [](const Rows& rows) { return std::pair(rows[0]->op == "sum", rows[0]->type == "float"); };
  if (runs.empty()) return;
  const Row* best = (*std::ranges::max_element(runs, {}, preference))[0];
  std::erase_if(runs, [&](const Rows& rows) { return rows[0]->type != best->type || rows[0]->op != best->op; });
}

/// Reduce has a root, reduce-scatter a bus factor below 1, and sendrecv a bus factor of 1 on any number of ranks. On a
/// single rank the factor is 0.
bool is_allreduce(const Rows& rows, const BusFactor& factor, const Table& table, const Placement& placement) {
  if (std::ranges::any_of(rows, &Row::has_root)) return false;
  if (factor.min > 1) return true;
  if (factor.max < 1) return factor.min == 0 && factor.max < 0.5;
  if (table.is_sendrecv || (placement.listed() > 2 && factor.max < 4.0 / 3)) return false;
  // Small sizes do not show the factor, but a reduce-scatter counts only one rank's share of the elements.
  return rows[0]->size_bytes <= rows[0]->count * (rows[0]->type == "float" ? 4 : 8);
}

std::optional<Run> allreduce_run(const Rows& rows, const Table& table, std::shared_ptr<const Placement> placement) {
  CheckedRows checked = check_rows(rows, table.has_cpu_times);
  if (checked.times_us.empty() && checked.error.empty()) return std::nullopt;
  if (!is_allreduce(rows, checked.factor, table, *placement)) return std::nullopt;
  // Concurrent jobs can corrupt each other's rows, so invalid rows are skipped.
  if (placement->has_concurrent_jobs() && !checked.times_us.empty()) checked.error.clear();
  return Run{rows[0]->place, std::move(checked), std::move(placement), table.has_cpu_times};
}

std::vector<Run> allreduce_runs(const std::vector<Table>& tables) {
  std::vector<Run> runs;
  auto placement = std::make_shared<const Placement>();
  BusFactor factor_of_list;
  std::size_t runs_before_list = 0;
  for (const Table& table : tables) {
    // A table without a device list may follow another collective's, but a second allreduce may be from other hosts.
    if (!table.inherits_devices || runs.size() > runs_before_list) {
      placement = std::make_shared<const Placement>(table.inherits_devices ? DeviceList() : table.devices);
      runs_before_list = runs.size();
      factor_of_list = {};
    }
    std::vector<Rows> divided = split_into_runs(table);
    if (table.has_header) keep_one_variant(divided);
    for (const Rows& rows : divided) {
      std::optional<Run> run = allreduce_run(rows, table, placement);
      if (!run) continue;
      // Later runs use the same device list, unless their bus factor shows another world size.
      if (factor_of_list.overlaps(run->checked.factor)) {
        factor_of_list = factor_of_list.intersection(run->checked.factor);
      } else {
        run->placement = std::make_shared<const Placement>();
      }
      runs.push_back(std::move(*run));
    }
  }
  return runs;
}

Sweep sweep_of(const Run& run, const BenchmarkOptions& options) {
  if (!run.checked.error.empty()) reject("{}", run.checked.error);
  const int ranks = run.placement->ranks(run.checked.factor, options);
  if (ranks == 1) {
    reject("it was measured on one rank, which sends nothing{}",
           run.placement->has_concurrent_jobs() ? ". Each process ran alone; build nccl-tests with MPI=1" : "");
  }
  return {.origin = fmt::format("nccl-tests{}{}", run.has_cpu_times ? " (times from algbw)" : "",
                                run.placement->has_concurrent_jobs() ? " (each host ran alone)" : ""),
          .ranks = ranks,
          .hosts = run.placement->hosts(ranks, options),
          .times_us = run.checked.times_us,
          .spreads = run.checked.spreads};
}

}  // namespace

std::vector<Sweep> sweeps_of(const std::vector<Table>& tables, const BenchmarkOptions& options) {
  std::vector<Run> runs = allreduce_runs(tables);
  if (runs.empty()) {
    const bool has_results = std::ranges::any_of(tables, [](const Table& table) {
      return std::ranges::any_of(table.rows, [](const Row& row) { return row.numbers.size() > 3; });
    });
    reject("{}", has_results ? "the log is that of another collective, and not that of all_reduce_perf"
                             : "the run ended before its first result");
  }
  if (runs.size() > kMaxRuns) reject("it has more runs than the limit of {}", kMaxRuns);
  runs = chosen_runs(std::move(runs), options);
  std::vector<Sweep> sweeps;
  for (const Run& run : runs) {
    try {
      sweeps.push_back(sweep_of(run, options));
    } catch (const UsageError& error) {
      if (runs.size() == 1) throw;
      reject("run {} of {}, from {}: {}. --model-run N takes one run alone", sweeps.size() + 1, runs.size(), run.place,
             error.what());
    }
  }
  return sweeps;
}

}  // namespace gradsync::detail::nccl_log
