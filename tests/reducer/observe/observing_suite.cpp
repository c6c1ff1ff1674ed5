// Tests step statistics, logging and trace recording, and that creating and destroying Reducers leaks nothing.
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

#include <gradsync/trace.hpp>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class Observing : public OnEveryRank {
 protected:
  void TearDown() override {
    world::barrier();
    if (rank_ == 0) std::filesystem::remove_all(folder_);
  }

  /// Returns the paths of all ranks' trace files, sorted.
  [[nodiscard]] std::vector<std::string> recorded() const {
    world::barrier();
    std::vector<std::string> paths;
    for (const auto& entry : std::filesystem::directory_iterator(folder_)) paths.push_back(entry.path());
    std::ranges::sort(paths);
    return paths;
  }

  /// Simulates 30 ms of backward computation. On a GPU it blocks the stream, and the host continues at once.
  void compute_for_30_ms() {
    const auto nap = [] { std::this_thread::sleep_for(std::chrono::milliseconds(30)); };
    if (group().device().is_host()) return nap();
    const Stream stream = current_stream(group().device());
    machine().wait(stream);
    openers_.emplace_back([nap, gate = Gate(stream)]() mutable {
      nap();
      gate.open();
    });
  }

  const std::string folder_ =
      world::gather(std::filesystem::temp_directory_path() / ("gradsync-recorded-" + std::to_string(getpid())))[0];
  std::vector<std::jthread> openers_;
};

TEST_P(Observing, StatisticsCountBytesAndTimeBackwardWhereItRuns) {
  Backward backward(group(), machine(), parameters_of({1000, 3000}),
                    {.first_bucket_bytes = 1, .record_timings = true, .wire_dtype = DType::bf16});
  backward->begin();
  compute_for_30_ms();
  backward.mark(1);
  backward.mark(0);
  const StepStatistics statistics = backward->finish().statistics();
  EXPECT_GE(statistics.backward_us, 29e3);
  EXPECT_GT(statistics.exposed_us, 0);
  EXPECT_GT(statistics.communication_us, 0);
  EXPECT_EQ(statistics.gradient_bytes, 16'000U);
  EXPECT_EQ(statistics.wire_bytes, size_ == 1 ? 16'000U : 8000U);
  ASSERT_EQ(statistics.buckets.size(), 2U);
  EXPECT_EQ(statistics.buckets[0].size_bytes, 12'000U);

  backward->begin({.sync = false});
  EXPECT_TRUE(backward->finish().statistics().buckets.empty());
}

TEST_P(Observing, TheLogGoesToASinkThatMayThrow) {
  const auto lines = std::make_shared<std::pair<std::mutex, std::string>>();
  const auto sink = [lines](LogLevel level, int rank, std::string_view line) {
    const std::lock_guard lock(lines->first);
    lines->second +=
        (level == LogLevel::info ? "info " : "other ") + std::to_string(rank) + ": " + std::string(line) + '\n';
    throw std::runtime_error("the disk is full");
  };
  Backward(new_group(std::chrono::seconds(30), {.log_sink = sink, .log_level = LogLevel::info}), machine(),
           parameters_of({4}))
      .pass(1);
  EXPECT_NE(lines->second.find("info " + std::to_string(rank_) + ": 1 parameters in 1 buckets"), std::string::npos)
      << lines->second;
  EXPECT_EQ(lines->second.find("other"), std::string::npos);
}

TEST_P(Observing, ARecordingHasEachRanksHooksAtTheTimesTheyRan) {
  {
    const std::vector<Parameter> parameters{
        {"a\"\n", {2, 3}}, {"", {4}, DType::bf16, 2}, {"a\"\n", {}, DType::f64, kUnknownHooks}};
    Backward backward(group(), machine(), parameters, {.find_unused_parameters = true, .trace_folder = folder_});
    backward->begin();
    backward.mark(0);
    backward->cancel();
    for (int pass = 0; pass < rank_; ++pass) {
      backward->begin({.sync = false});
      backward->finish();
    }
    backward->begin();
    backward.mark(1);
    compute_for_30_ms();
    for (const ParameterId id : {1U, 2U}) backward.mark(id);
    backward->finish();
  }
  const Trace trace = read_trace(recorded());
  EXPECT_TRUE(trace.warnings.empty() && trace.find_unused_parameters);
  ASSERT_EQ(trace.parameters.size(), 3U);
  EXPECT_EQ(trace.parameters[0].name, "a\"\n");
  EXPECT_EQ(trace.parameters[0].shape, (std::vector<std::int64_t>{2, 3}));
  EXPECT_EQ(trace.parameters[1].hooks, 2);
  // The ranks ran different numbers of accumulating passes, so the reader aligns them at their synchronised passes.
  ASSERT_EQ(trace.passes.size(), ranks_ * ranks_);
  for (const TracePass& pass : trace.passes) {
    EXPECT_EQ(pass.sync, pass.step == size_ - 1);
    if (!pass.sync) continue;
    ASSERT_EQ(pass.ready.size(), 3U);
    EXPECT_EQ(pass.ready[2].parameter, 2U);
    EXPECT_GE(pass.ready[1].at_us - pass.ready[0].at_us, 29e3);
    EXPECT_GE(pass.backward_us, pass.ready[2].at_us);
  }
}

TEST_P(Observing, ARecordingKeepsWeightsAbandoningAndJoining) {
  {
    Backward backward(group(), machine(), parameters_of({4}), {.step_agreement = true, .trace_folder = folder_});
    for (int step = 0; rank_ == 0 && step < 2; ++step) {
      backward->begin({.weight = 2.5});
      backward.mark(0);
      step == 0 ? backward->finish() : backward->abandon();
    }
    while (backward->join()) {
    }
  }
  const Trace trace = read_trace(recorded());
  ASSERT_EQ(trace.passes.size(), 2 * ranks_);
  for (const TracePass& pass : trace.passes) {
    EXPECT_EQ(pass.weight, pass.rank == 0 ? 2.5 : 0);
    EXPECT_EQ(pass.abandon, pass.rank == 0 && pass.step == 1);
  }
}

TEST_P(Observing, AFolderThatCannotBeMadeIsRejectedBeforeAnyCollective) {
  EXPECT_TRUE(
      throws<FileError>([&] { Reducer(group(), {}, {.trace_folder = "/dev/null/traces"}); }, {"/dev/null/traces"}));
  group().barrier();
}

TEST_P(Observing, ReducersLiveSideBySideAndAreReplacedWithoutALeak) {
  const auto resources_held = [] {
    std::ifstream maps("/proc/self/maps");
    std::ptrdiff_t count = 0;
    for (std::string line; std::getline(maps, line);)
      count += line.find("/dev/shm/gradsync") != std::string::npos || line.find("/memfd:gradsync") != std::string::npos
                   ? 1
                   : 0;
    for (const char* folder : {"/proc/self/fd", "/proc/self/task"})
      count += std::distance(std::filesystem::directory_iterator(folder), {});
    return count;
  };
  Backward steady(group(), machine(), parameters_of({5}), {.overlap = false});
  std::ptrdiff_t after_first = 0;
  Allocation outliving;
  constexpr std::int64_t kRounds = 8;
  for (std::int64_t round = 1; round <= kRounds; ++round) {
    Backward growing(group(), machine(), parameters_of({round, 100}), {.compute_norm = true});
    steady->begin();
    steady.produce(0, 2);
    EXPECT_TRUE(growing.holds(growing.pass(3), 0, 3));
    EXPECT_TRUE(steady.holds(steady->finish(), 0, 2));
    outliving = growing->arena();
    if (round == 1) after_first = resources_held();
    // The bound has some slack, because /proc may briefly list a thread that has already been joined.
    if (round == kRounds) {
      EXPECT_LT(resources_held(), after_first + kRounds - 2);
    }
  }
  EXPECT_EQ(machine().read(part(outliving.as(DType::f32), 0, 1)), Values{3});
}

GRADSYNC_RUN_ON(Observing, all_setups());

}  // namespace
}  // namespace gradsync::test
