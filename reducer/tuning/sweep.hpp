// Fitting a cost model to the runs of a benchmark.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/planning.hpp>

#include "comm/base/reject.hpp"

namespace gradsync::detail {

/// One run of a benchmark over a range of sizes.
struct Sweep {
  /// The program that measured it.
  std::string origin{};
  bool over_mpi = false;
  int ranks = 0;
  int hosts = 1;
  /// Allreduce time by size in bytes.
  std::map<double, double> times_us{};
  /// For each size, the relative spread of its measurements.
  std::vector<double> spreads{};
};

/// One allreduce sweep for each report of `gradsync bench --json` in the text. Rejects a text that has none.
std::vector<Sweep> bench_sweeps(std::string_view text);

/// Returns the run that `options.run` selects, or else all runs.
template <class Run>
std::vector<Run> chosen_runs(std::vector<Run> runs, const BenchmarkOptions& options) {
  if (!options.run) return runs;
  if (*options.run < 1 || static_cast<std::size_t>(*options.run) > runs.size()) {
    reject("--model-run is {}, but the file's allreduce runs are numbered from 1 to {}", *options.run, runs.size());
  }
  return {std::move(runs[static_cast<std::size_t>(*options.run - 1)])};
}

/// Runs on one host give the link within a host, and runs on several the link between hosts. Several runs of one size
/// of job must be repeats of each other, or they are rejected. A size then has its time from the first run that
/// measured it.
CostModel fit(const std::vector<Sweep>& sweeps);

}  // namespace gradsync::detail
