// Tests capturing steps and collectives in CUDA graphs.
#include <cmath>
#include <mutex>

#include "tests/support/backward.hpp"
#include "tests/support/graph.hpp"

namespace gradsync::test {
namespace {

class InGraphs : public OnEveryRank {
 protected:
  static Stream stream() { return current_stream(group().device()); }

  static void warm_up(Backward& backward) {
    for (int step = 0; step < 2; ++step) backward.pass(0).synchronize();
  }

  /// Runs a step in which backward copies `fresh` into each gradient, and the optimiser copies gradient 0 into `seen`.
  void run_step(Backward& backward, std::size_t parameter_count, const Buffer& fresh, const Buffer& seen) {
    backward->begin();
    for (ParameterId id = parameter_count; id-- > 0;) {
      machine().copy(backward.gradient(id), fresh);
      backward.mark(id);
    }
    machine().copy(seen, as_buffer(backward->finish().gradient(0)));
  }
};

class NcclGraphs : public InGraphs {};

TEST_P(NcclGraphs, AWholeStepIsReplayedBetweenOrdinaryOnes) {
  std::vector<std::int64_t> counts(130, 3);
  counts[0] = 5000;
  const Buffer fresh = machine().buffer(Values(5000));
  const Buffer seen = machine().buffer(Values(5000));
  for (const ReducerOptions& options : {ReducerOptions{.first_bucket_bytes = 1},
                                        {.storage = Storage::staged, .deterministic = true, .compute_norm = true},
                                        {.storage = Storage::inplace, .sharded = true, .wire_dtype = DType::bf16}}) {
    Backward backward(group(), machine(), parameters_of(counts), options);
    warm_up(backward);
    const CapturedGraph graph(stream(), [&] {
      run_step(backward, counts.size(), fresh, seen);
      backward
          ->allgather_shards([&] {
            std::vector<Buffer> weights(counts.size(), Buffer{.device = seen.device});
            weights[0] = seen;
            return weights;
          }())
          .wait();
    });
    for (const double factor : {1.0, 2.0, 4.0}) {
      machine().write(fresh, Values(5000, factor * size_ * (rank_ + 1)));
      graph.launch();
      const double mean = factor * size_ * (size_ + 1) / 2;
      for (const double got : machine().read(seen)) ASSERT_NEAR(got, mean, 1e-6 * mean);
      if (options.compute_norm) {
        EXPECT_NEAR(machine().read(backward->norm_buffer().as(DType::f64))[0], mean * std::sqrt(5387), 1e-6);
      }
      if (factor == 2) backward.pass(7).synchronize();
    }
    group().check();
  }
}

TEST_P(NcclGraphs, AccumulatingPassesAndOperationsAreCapturedToo) {
  Backward backward(group(), machine(), parameters_of({8}), {.op = ReduceOp::sum});
  warm_up(backward);
  const Buffer loss = machine().buffer({1});
  const CapturedGraph graph(stream(), [&] {
    backward->begin({.sync = false});
    backward.mark(0);
    backward->finish();
    group().allreduce(loss, {.deterministic = true}).wait();
  });
  for (int replay = 0; replay < 3; ++replay) graph.launch();
  EXPECT_EQ(machine().read(loss), Values{std::pow(size_, 3)});
}

// cudaStreamEndCapture fails if a stream that was forked from the capture has not been joined back to it.
TEST_P(NcclGraphs, ACaptureMayEndAfterAnAccumulatingPassOnAnotherStream) {
  Backward backward(group(), machine(), parameters_of({8}));
  warm_up(backward);
  const Buffer fresh = machine().buffer(Values(8, 5));
  const Buffer seen = machine().buffer(Values(8));
  const Stream side = machine().new_stream();
  detail::cuda::Event fork;
  const CapturedGraph graph(stream(), [&] {
    fork.record(stream());
    fork.make_stream_wait(side);
    backward->begin({.sync = false, .stream = side});
    machine().copy(backward.gradient(0), fresh, side);
    backward.mark(0);
    backward->finish();
    machine().copy(seen, backward.gradient(0));
  });
  graph.launch();
  EXPECT_EQ(machine().read(seen), Values(8, 5));
}

TEST_P(NcclGraphs, CallsThatNeedTheHostAreRejectedAndLeaveTheCaptureValid) {
  const Buffer buffer = machine().buffer({1});
  Backward cold(group(), machine(), parameters_of({4}));
  Backward unused(group(), machine(), parameters_of({4}), {.find_unused_parameters = true});
  Backward agreeing(group(), machine(), parameters_of({4}), {.step_agreement = true});
  Backward timed(group(), machine(), parameters_of({4}), {.record_timings = true});
  Backward fine(group(), machine(), parameters_of({4}), {.compute_norm = true});
  cold.pass(0).synchronize();
  warm_up(fine);
  const Stream outside = machine().new_stream();

  const CapturedGraph graph(stream(), [&] {
    EXPECT_TRUE(throws<UsageError>([&] { cold->begin(); }, {"run two steps first"}));
    EXPECT_TRUE(throws<UsageError>([&] { unused->begin(); }, {"CUDA graph", "find_unused_parameters"}));
    EXPECT_TRUE(throws<UsageError>([&] { agreeing->begin(); }, {"CUDA graph", "step_agreement"}));
    EXPECT_TRUE(throws<UsageError>([&] { timed->begin(); }, {"CUDA graph", "record_timings"}));
    EXPECT_TRUE(throws<UsageError>([&] { group().barrier(); }, {"barrier", "CUDA graph"}));
    EXPECT_TRUE(throws<UsageError>([&] { std::ignore = group().compare_replicas(buffer); },
                                   {"compare_replicas", "CUDA graph"}));
    EXPECT_TRUE(throws<UsageError>([&] { std::ignore = group().allocate(8); }, {"allocate", "CUDA graph"}));
    EXPECT_TRUE(throws<UsageError>([&] { std::ignore = group().split(0); }, {"split", "CUDA graph"}));
    EXPECT_TRUE(throws<UsageError>([&] { Reducer(group(), {}); }, {"Reducer", "CUDA graph"}));
    fine->begin();
    EXPECT_TRUE(throws<UsageError>([&] { fine.mark(0, outside); }, {"mark_ready", "not being captured"}));
    fine.mark(0);
    EXPECT_TRUE(throws<UsageError>([&] { fine->finish({outside}); }, {"finish", "not being captured"}));
    const Step step = fine->finish();
    EXPECT_TRUE(throws<UsageError>([&] { step.synchronize(); }, {"CUDA graph"}));
    EXPECT_TRUE(throws<UsageError>([&] { std::ignore = step.norm(); }, {"CUDA graph"}));
  });
  machine().write(fine.gradient(0), Values(4, 3));
  graph.launch();
  EXPECT_NEAR(machine().read(fine->norm_buffer().as(DType::f64))[0], 6, 1e-5);
}

TEST_P(NcclGraphs, AReplayThatAPeerNeverJoinsTimesOut) {
  if (size_ != 2) GTEST_SKIP() << "it takes seconds, so it runs at 2 ranks only";
  const ProcessGroup own = short_timeout_group();
  const Buffer buffer = machine().buffer(Values(100));
  own.allreduce(buffer).synchronize();
  const CapturedGraph graph(stream(), [&] { own.allreduce(buffer).wait(); });
  // The timeout must also fire when two graphs hang at once, which must not be mistaken for one graph that has
  // finished.
  const Stream other = machine().new_stream();
  const CapturedGraph second(other, [&] { own.allreduce(buffer, {.stream = other}).wait({other}); });
  if (rank_ == 0) {
    graph.launch();
    second.launch();
    machine().wait(stream());
    machine().wait(other);
    EXPECT_TRUE(throws<TimeoutError>([&] { own.check(); }, {"a CUDA graph timed out"}));
  }
  world::barrier();
}

TEST_P(NcclGraphs, TeardownWithALiveGraphWarnsAndLeavesTheGraphUsable) {
  if (size_ != 2) GTEST_SKIP() << "it takes seconds, so it runs at 2 ranks only";
  const auto warnings = std::make_shared<std::pair<std::mutex, std::string>>();
  const auto sink = [warnings](LogLevel, int, std::string_view line) {
    const std::lock_guard lock(warnings->first);
    warnings->second += line;
  };
  const Buffer fresh = machine().buffer(Values(4, rank_));
  const Buffer seen = machine().buffer(Values(4));
  std::optional<CapturedGraph> graph;
  {
    Backward backward(new_group(std::chrono::seconds(30), {.log_sink = sink}), machine(), parameters_of({4}));
    warm_up(backward);
    graph.emplace(stream(), [&] { run_step(backward, 1, fresh, seen); });
  }
  EXPECT_NE(warnings->second.find("Destroy the cudaGraphExec_t"), std::string::npos) << warnings->second;
  graph->launch();
  EXPECT_EQ(machine().read(seen), Values(4, 0.5));
}

TEST_P(InGraphs, MpiRejectsCapture) {
  Backward backward(group(), machine(), parameters_of({4}));
  warm_up(backward);
  const CapturedGraph graph(stream(), [&] {
    EXPECT_TRUE(throws<UsageError>([&] { backward->begin(); }, {"CUDA graph", "host"}));
    EXPECT_TRUE(throws<UsageError>([&] { group().allreduce(backward.gradient(0)); }, {"CUDA graph", "host"}));
  });
  EXPECT_TRUE(backward.holds(backward.pass(2), 0, 2));
}

GRADSYNC_RUN_ON(InGraphs, std::vector{device_setups()[0]});
GRADSYNC_RUN_ON(NcclGraphs, std::vector{device_setups()[1]});

}  // namespace
}  // namespace gradsync::test
