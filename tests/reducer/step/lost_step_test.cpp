// Tests what an optimiser that is already enqueued on the stream sees when NCCL is aborted during its step.
#include <barrier>
#include <latch>

#include "tests/comm/nccl/nccl_fixture.hpp"
#include "tests/support/backward.hpp"
#include "tests/support/graph.hpp"
#include "tests/support/optimizer.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kCount = 1000;
constexpr int kCompleteSteps = 3;

/// One rank of a training loop that never synchronises with the host. The ranks' gradients sum to 3.
class Trainer {
 public:
  Trainer(const ProcessGroup& group, const ReducerOptions& options)
      : machine_(group.device()),
        source_(machine_.buffer(Values(kCount, std::array{30, -30, 3}.at(static_cast<std::size_t>(group.rank()))))),
        backward_(group, machine_, parameters_of({kCount}), options),
        optimizer_(as_gradient(backward_.gradient(0)), backward_->skip_flag()),
        with_norm_(options.compute_norm),
        by_bucket_(options.bucket_results) {}

  void step() {
    backward_->begin();
    machine_.copy(backward_.gradient(0), source_);
    backward_.mark(0);
    while (by_bucket_ && backward_->next_bucket()) optimizer_.step();
    backward_->finish();
    if (!by_bucket_) optimizer_.step();
  }

  void expect_steps(std::size_t complete, bool skipped) {
    EXPECT_EQ(optimizer_.weights(), Values(kCount, Optimizer::after(Values(complete, 3))));
    EXPECT_EQ(machine_.read(backward_->skip_flag().as(DType::f32)), Values{skipped ? 1.0 : 0.0});
    EXPECT_EQ(machine_.read(backward_.gradient(0)), Values(kCount, skipped ? 0 : 3));
    if (with_norm_) {
      EXPECT_EQ(machine_.read(backward_->norm_buffer().as(DType::f64))[1], skipped ? 1 : 0);
    }
  }

 private:
  Machine machine_;
  Buffer source_;
  Backward backward_;
  Optimizer optimizer_;
  bool with_norm_;
  bool by_bucket_;
};

using LostStep = NcclFixture;

TEST_F(LostStep, ALostRankLeavesTheWeightsOfTheLastCompleteStep) {
  for (const ReducerOptions& options : {ReducerOptions{.op = ReduceOp::sum},
                                        {.storage = Storage::staged, .op = ReduceOp::sum, .compute_norm = true},
                                        {.storage = Storage::inplace, .op = ReduceOp::sum, .wire_dtype = DType::bf16},
                                        {.op = ReduceOp::sum, .bucket_results = true}}) {
    store_ = memory_store();
    std::latch all_done(kRanks);
    on_each_rank([&](int rank) {
      const ProcessGroup group = join(rank, 1s);
      Trainer trainer(group, options);
      for (int step = 0; step < kCompleteSteps; ++step) trainer.step();
      trainer.expect_steps(kCompleteSteps, false);
      if (rank != 2) {
        // Two steps are on the stream when NCCL is aborted.
        trainer.step();
        trainer.step();
        trainer.expect_steps(kCompleteSteps, true);
        EXPECT_TRUE(blames<TimeoutError>({2}, [&] { trainer.step(); },
                                         {options.bucket_results ? "may be partly applied" : ""}));
      }
      all_done.arrive_and_wait();
    });
  }
}

TEST_F(LostStep, ALostRankInAGraphReplayLeavesTheWeightsOfTheLastCompleteStep) {
  // CUDA forbids a thread to synchronise while another is capturing, so barriers surround the capture.
  std::barrier together(kRanks);
  std::latch all_done(kRanks);
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank, 1s);
    Trainer trainer(group, {.op = ReduceOp::sum, .compute_norm = true});
    for (int step = 0; step < 2; ++step) trainer.step();
    trainer.expect_steps(2, false);
    together.arrive_and_wait();
    const CapturedGraph graph(current_stream(group.device()), [&] { trainer.step(); });
    together.arrive_and_wait();
    // After these replays, the stale data that an aborted kernel reads includes the token of an earlier replay.
    for (int replay = 0; replay < 2; ++replay) graph.launch();
    trainer.expect_steps(4, false);
    if (rank != 2) {
      for (int replay = 0; replay < 2; ++replay) graph.launch();
      trainer.expect_steps(4, true);
      EXPECT_TRUE(throws<TimeoutError>([&] { group.check(); }));
    }
    all_done.arrive_and_wait();
  });
}

// Rank 2 is a straggler, and gets no error report because it cannot read the store. The other ranks' aborted kernels
// have left stale data behind, which lets its own kernels finish.
TEST_F(LostStep, ARankThatHasNotHeardOfAnAbortSkipsTheStepToo) {
  std::latch others_aborted(2);
  std::latch all_done(kRanks);
  on_each_rank([&](int rank) {
    const auto store_cut_off = std::make_shared<std::atomic<bool>>(false);
    const Store store{store_.set, [store_cut_off, get = store_.get](const std::string& key) {
                        return *store_cut_off ? std::nullopt : get(key);
                      }};
    const ProcessGroup group = make_nccl_group(store, rank, kRanks, {.device = rank, .timeout = 20s});
    Trainer trainer(group, {.op = ReduceOp::sum});
    for (int step = 0; step < kCompleteSteps; ++step) trainer.step();
    trainer.expect_steps(kCompleteSteps, false);
    *store_cut_off = true;
    group.barrier();
    if (rank == 2) others_aborted.wait();
    trainer.step();
    if (rank != 2) group.abort("out of luck");
    trainer.expect_steps(kCompleteSteps, true);
    if (rank != 2) others_aborted.count_down();
    EXPECT_TRUE(throws<GroupError>([&] { group.barrier(); }));
    all_done.arrive_and_wait();
  });
}

TEST_F(LostStep, TheErrorSaysSoIfABroadcastWasWritingToWeights) {
  std::latch all_done(kRanks);
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank, 1s);
    Machine machine(group.device());
    const Buffer weights = machine.buffer({1, 2, 3});
    group.broadcast(weights, 2).synchronize();
    if (rank != 2) {
      EXPECT_TRUE(throws<TimeoutError>([&] { group.broadcast(weights, 2).synchronize(); }, {"weights", "invalid"}));
    }
    all_done.arrive_and_wait();
    group.abort("the test is over");
    if (rank == 2) {
      EXPECT_FALSE(throws<GroupError>([&] { group.check(); }, {"invalid"}));
    }
  });
}

}  // namespace
}  // namespace gradsync::test
