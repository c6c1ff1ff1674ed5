// Tests what sparse gradients send and reject. combinations_suite.cpp checks their results.
#include <numeric>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

using Sparse = OnEveryRank;

TEST_P(Sparse, OnlyTheRowsAreSentAndNeverMoreThanADenseAllreduceWould) {
  constexpr std::size_t kRows = 48;
  constexpr std::size_t kRowBytes = 16 * sizeof(float);
  // A dense gradient of the second table would take 64 TiB.
  for (const std::int64_t table_rows : {std::int64_t{kRows}, std::int64_t{1} << 40}) {
    const bool full = table_rows == kRows;
    Backward backward(group(), machine(), {{.shape = {table_rows, 16}, .sparse_rows = kRows}},
                      {.record_timings = true});
    Values indices(kRows);
    std::iota(indices.begin(), indices.end(), full ? 0 : 1e11 * rank_);
    backward->begin();
    backward.produce_rows(0, indices, Values(kRows * 16, size_));
    const Step step = backward->finish();
    EXPECT_EQ(machine().read(step.rows(0).values), Values((full ? 1 : ranks_) * kRows * 16, full ? size_ : 1));
    const std::size_t rows_sent = (ranks_ - 1) * (full ? 2 * kRows / ranks_ : kRows);
    EXPECT_EQ(step.statistics().sparse_bytes, (rows_sent * kRowBytes) + ((ranks_ - 1) * kRows * sizeof(std::int64_t)));
  }
}

TEST_P(Sparse, ZeroedRowsAreDroppedAndBadOnesAreRejectedWithoutLoss) {
  Backward backward(group(), machine(), {{.name = "table", .shape = {10, 2}, .sparse_rows = 3}, {"dense", {2}}});
  backward->begin({.sync = false});
  backward.produce_rows(0, {5}, {9, 9});
  backward->finish();
  backward->zero_gradients();
  backward->begin();
  backward.produce_rows(0, {7, 7}, {1, 2, 3, 4});
  EXPECT_TRUE(throws<UsageError>([&] { backward.produce_rows(0, {1, 2}, Values(4)); }, {"`sparse_rows` is 3"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward.produce_rows(0, {1}, Values(3)); }, {"values of 1 rows", "2 f32"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward->mark_ready(0); }, {"\"table\" is sparse"}));
  EXPECT_TRUE(throws<UsageError>([&] { backward.produce_rows(1, {}, {}); }, {"not sparse"}));
  EXPECT_TRUE(GetParam().on_device ||
              throws<UsageError>([&] { backward.produce_rows(0, {-1}, Values(2)); }, {"no row -1"}));
  backward.produce(1, 1);
  const Step step = backward->finish();
  EXPECT_EQ(machine().read(step.rows(0).indices), Values{7});
  EXPECT_EQ(machine().read(step.rows(0).values), (Values{4, 6}));
  EXPECT_TRUE(throws<UsageError>([&] { std::ignore = step.gradient(0); }, {"Step::rows"}));
  EXPECT_TRUE(throws<UsageError>([&] { Reducer(group(), {{.sparse_rows = 1}}); }, {"no rows"}));
}

TEST_P(Sparse, ARowOutOfRangeOnADeviceFailsTheGroup) {
  if (!GetParam().on_device) GTEST_SKIP() << "the host rejects it at once";
  Backward backward(new_group(), machine(), {{.name = "table", .shape = {10}, .sparse_rows = 1}});
  world::barrier();
  const auto step = [&] {
    backward->begin();
    backward.produce_rows(0, {rank_ == 0 ? 10.0 : 0.0}, {1});
    backward->finish();
  };
  EXPECT_TRUE(blames({0}, step, {"gave row 10 of \"table\""}));
}

GRADSYNC_RUN_ON(Sparse, all_setups());

}  // namespace
}  // namespace gradsync::test
