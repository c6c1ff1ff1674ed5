#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

using Unused = OnEveryRank;

TEST_P(Unused, CountsAsZerosAndIsReportedIfNoRankUsedIt) {
  for (const Storage storage : kStorages) {
    Backward backward(group(), machine(), parameters_of({5, 5, 5}),
                      {.storage = storage, .find_unused_parameters = true});
    backward.pass(99);
    for (ParameterId id = 0; id < 3; ++id) machine().write(backward.gradient(id), Values(5, 99));
    backward->begin();
    backward.produce(0, 0);
    if (rank_ == size_ - 1) backward.produce(1, 12);
    const Step step = backward->finish();
    EXPECT_TRUE(step.used(0) && step.used(1));
    EXPECT_FALSE(step.used(2));
    EXPECT_TRUE(backward.holds(step, 1, 12.0 / size_));
    EXPECT_TRUE(backward.holds(step, 2, 0));
    EXPECT_TRUE(same(machine().read(backward.gradient(2)), Values(5, storage == Storage::staged ? 99 : 0)));
  }
}

TEST_P(Unused, LargeOnesLeaveNothingOfTheirOldContentsInTheMean) {
  // On the host, one of them spans several rounds.
  const std::int64_t largest = GetParam().on_device || GetParam().small_rounds ? 3000 : 600'000;
  const std::vector<std::int64_t> counts{2500, 7, 4099, 2048, largest, 3000};
  for (const ReducerOptions& options : {ReducerOptions{.find_unused_parameters = true},
                                        {.storage = Storage::staged, .find_unused_parameters = true},
                                        {.find_unused_parameters = true, .wire_dtype = DType::bf16}}) {
    Backward backward(group(), machine(), parameters_of(counts), options);
    for (const unsigned pattern : {0b011010U, 0b100101U}) {
      const auto uses = [&](int rank, ParameterId id) { return id != 3 && (pattern >> ((id + rank) % 6) & 1U) != 0; };
      backward.pass(99);
      backward->begin();
      for (ParameterId id = 0; id < counts.size(); ++id) {
        if (uses(rank_, id)) backward.produce(id, 12.0 * (rank_ + 1));
      }
      const Step step = backward->finish();
      for (ParameterId id = 0; id < counts.size(); ++id) {
        double sum = 0;
        for (int rank = 0; rank < size_; ++rank) sum += uses(rank, id) ? 12.0 * (rank + 1) : 0;
        EXPECT_TRUE(backward.holds(step, id, sum / size_)) << id;
      }
    }
  }
}

TEST_P(Unused, TheMapIsSentOnceAStepWhateverWasUsed) {
  Backward backward(group(), machine(), parameters_of({5, 5}),
                    {.find_unused_parameters = true, .first_bucket_bytes = 1});
  // The Reducer rotates through several maps of used parameters. Nine steps are enough to reuse each of them.
  for (int round = 0; round < 9; ++round) {
    const bool used_here = round % 3 == 0 || (round % 3 == 1 && rank_ == 0);
    backward->begin();
    for (ParameterId id = 0; id < 2 && used_here; ++id) backward.produce(id, 1);
    const Step step = backward->finish();
    EXPECT_EQ(step.collectives(), size_ == 1 ? 0U : 3U);
    EXPECT_EQ(step.used(1), round % 3 != 2);
  }
}

TEST_P(Unused, MaySendItsContents) {
  Backward backward(group(), machine(), parameters_of({5}),
                    {.find_unused_parameters = true, .send_unused_contents = true});
  machine().write(backward.gradient(0), Values(5, rank_ + 1));
  backward->begin();
  const Step step = backward->finish();
  EXPECT_FALSE(step.used(0));
  EXPECT_TRUE(backward.holds(step, 0, (size_ + 1) / 2.0));
}

TEST_P(Unused, MarkUnusedKeepsTheOverlap) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  Backward backward(group(), machine(), parameters_of({5, 5}),
                    {.find_unused_parameters = true, .first_bucket_bytes = 1, .record_timings = true});
  // On NCCL the first step does not overlap.
  backward.pass(0).synchronize();
  backward->begin();
  backward->mark_unused(1);
  backward.produce(0, 1);
  const Step step = backward->finish();
  EXPECT_LT(step.timings()[0].launched_us, step.timings()[1].ready_us);
  EXPECT_FALSE(step.used(1));
}

TEST_P(Unused, MeansUnusedInTheWholeWindow) {
  Backward backward(group(), machine(), parameters_of({5, 5}), {.find_unused_parameters = true});
  backward->begin({.sync = false});
  backward.produce(0, 7);
  backward->finish();
  backward->cancel();

  backward->begin({.sync = false});
  backward.produce(1, 3);
  backward->finish();
  backward->begin();
  backward->mark_unused(1);
  const Step step = backward->finish();
  EXPECT_FALSE(step.used(0));
  EXPECT_TRUE(step.used(1));
  EXPECT_TRUE(backward.holds(step, 1, 3));
}

TEST_P(Unused, ComesLastInTheRebuiltBuckets) {
  Backward backward(group(), machine(), parameters_of({5, 5, 5}),
                    {.find_unused_parameters = true, .first_bucket_bytes = 1, .bucket_bytes = 1});
  backward->begin();
  backward.produce(rank_ == 0 ? 0 : 1, 1);
  backward->finish();
  EXPECT_EQ(layout_of(backward->plan()), (Layout{{0}, {2}, {1}}));
}

GRADSYNC_RUN_ON(Unused, all_setups());

}  // namespace
}  // namespace gradsync::test
