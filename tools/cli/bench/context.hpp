#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "tools/cli/bench/pattern.hpp"
#include "tools/cli/bench/table.hpp"
#include "tools/cli/bench/vendor.hpp"
#include "tools/cli/common/call_timeout.hpp"

namespace gradsync::cli {

/// Does something so many times, and returns the microseconds that count.
using Contender = std::function<double(std::size_t iterations)>;

/// What one rank measures with. Its methods are collective.
class Rig {
 public:
  Rig(const BenchOptions& bench_options, const ProcessGroup& ranks);

  /// Counts the whole of `call`, until the compute stream has caught up.
  template <class Call>
  Contender timed(Call call) {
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

  /// Warms each contender up, and then gives them runs in turn. An empty one gets none.
  std::vector<Runs> alternate(const std::vector<Contender>& contenders);
  /// Over all ranks.
  std::uint64_t total(std::uint64_t own);
  /// A peer that gets another result has not done the same work, so its time would mean nothing.
  void require_right(std::uint64_t own_wrong, std::string_view peer);

  static double microseconds_since(std::chrono::steady_clock::time_point start) {
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }

  const BenchOptions& options;
  const ProcessGroup& group;
  tools::Watch watch;
  Memory memory;
  StreamGuard stream;
  Pattern pattern;
  std::unique_ptr<Vendor> vendor;
  Table table;

 private:
  std::vector<double> combine(std::vector<double> values, ReduceOp op);
  int count_hosts();
};

// The modes.
void bench_collectives(Rig& rig);
void bench_trace(Rig& rig, const Trace& trace);
void bench_kernels(Rig& rig, const Trace& trace);
void bench_launch(Rig& rig);

}  // namespace gradsync::cli
