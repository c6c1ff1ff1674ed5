#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "tools/cli/bench/pattern.hpp"
#include "tools/cli/bench/table.hpp"
#include "tools/cli/bench/vendor.hpp"
#include "tools/cli/common/call_timeout.hpp"

namespace gradsync::cli {

/// Runs `iterations` iterations of a benchmark, and returns the total microseconds of their timed parts.
using TimedLoop = std::function<double(std::size_t iterations)>;

/// The state that all benchmark modes share on one rank. All ranks must call its methods together.
class BenchContext {
 public:
  BenchContext(const BenchOptions& bench_options, const ProcessGroup& process_group);

  /// Returns a loop that times `call`, including the wait for the compute stream at the end.
  template <class Call>
  TimedLoop timed(Call call) {
    return [this, call](std::size_t iterations) {
      const auto start = std::chrono::steady_clock::now();
      for (std::size_t i = 0; i < iterations; ++i) {
        call();
        watch.note_progress();
      }
      memory.wait();
      return microseconds_since(start);
    };
  }

  /// Warms up each loop, then times them in alternation so that drift affects all alike. Empty loops are skipped.
  std::vector<Runs> alternate(const std::vector<TimedLoop>& loops);
  /// Returns the name of the peer's call for `collective`, or "" if there is no peer.
  [[nodiscard]] std::string peer_name(Collective collective) const { return vendor ? vendor->name_of(collective) : ""; }
  /// Sums `own` over all ranks.
  std::uint64_t total(std::uint64_t own);
  /// Throws if the peer (the baseline without gradsync) gave wrong results, since its time would then mean nothing.
  void require_correct_peer(std::uint64_t own_wrong, std::string_view peer);

  static double microseconds_since(std::chrono::steady_clock::time_point start) {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  const BenchOptions& options;
  const ProcessGroup& group;
  tools::Watch watch;
  Memory memory;
  StreamGuard stream;
  Pattern pattern;
  /// This is null over UCX, which has no collectives to compare with.
  std::unique_ptr<Vendor> vendor;
  Table table;

 private:
  std::vector<double> combine(std::vector<double> values, ReduceOp op);
  int count_hosts();
};

// One function for each `BenchMode`.
void bench_collectives(BenchContext& context);
void bench_trace(BenchContext& context, const Trace& trace);
void bench_kernels(BenchContext& context, const Trace& trace);
void bench_launch(BenchContext& context);

}  // namespace gradsync::cli
