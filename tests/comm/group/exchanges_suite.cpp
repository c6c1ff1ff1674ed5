// Tests the collectives of unequal counts, `reduce`, and grouped sends and receives.
#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

class Exchanges : public OnEveryRank {
 protected:
  /// What `from` has for `to`. Some lengths are 0, and some take several rounds.
  static Values message(int from, int to) {
    const auto seed = static_cast<std::uint64_t>((7L * from) + to);
    return random_values(seed, std::array<std::size_t, 5>{1024, 0, 2500, 3, 70}.at((seed + 2) % 5), DType::f32);
  }

  /// Returns a buffer for each rank, which holds `values_of(rank)`, or as many zeros if it is to be `blank`.
  template <class ValuesOf>
  std::vector<Buffer> for_each_rank(ValuesOf values_of, bool blank) {
    std::vector<Buffer> buffers;
    buffers.reserve(ranks_);
    for (int rank = 0; rank < size_; ++rank)
      buffers.push_back(machine().buffer(blank ? Values(values_of(rank).size()) : values_of(rank)));
    return buffers;
  }

  template <class ValuesOf>
  void expect_each_rank(const std::vector<Buffer>& buffers, ValuesOf values_of) {
    for (int rank = 0; const Buffer& buffer : buffers) EXPECT_TRUE(same(machine().read(buffer), values_of(rank++)));
  }

  const int last_ = size_ - 1;
};

TEST_P(Exchanges, AllgathervAndAlltoallvTakeAnyCounts) {
  const auto input_of = [](int rank) { return message(rank, 0); };
  for (const bool in_place : {false, true}) {
    const std::vector<Buffer> gathered = for_each_rank(input_of, true);
    const Buffer input = in_place ? gathered[self_] : machine().buffer(input_of(rank_));
    machine().write(input, input_of(rank_));
    group().allgatherv(input, gathered).wait();
    expect_each_rank(gathered, input_of);
  }
  const auto received_from = [&](int rank) { return message(rank, rank_); };
  const std::vector<Buffer> outputs = for_each_rank(received_from, true);
  group().alltoallv(for_each_rank([&](int rank) { return message(rank_, rank); }, false), outputs).wait();
  expect_each_rank(outputs, received_from);
}

TEST_P(Exchanges, GatherAndScatterNeedTheirListsOnlyOnTheRoot) {
  const auto input_of = [](int rank) { return message(rank, 1); };
  const std::vector<Buffer> on_root = rank_ == last_ ? for_each_rank(input_of, true) : std::vector<Buffer>();
  group().gather(machine().buffer(input_of(rank_)), on_root, last_).wait();
  expect_each_rank(on_root, input_of);
  const Buffer output = machine().buffer(Values(input_of(rank_).size()));
  group().scatter(on_root, output, last_).wait();
  EXPECT_TRUE(same(machine().read(output), input_of(rank_)));
}

TEST_P(Exchanges, ReduceChangesOnlyTheRoot) {
  for (const ReduceOptions& options :
       {ReduceOptions{.op = ReduceOp::mean, .scale = 3}, {.deterministic = true}, {.op = ReduceOp::max}}) {
    std::vector<Buffer> buffers;
    for (const DType dtype : {DType::f32, DType::f16})
      buffers.push_back(machine().buffer(terms(1, 3001, dtype)[self_], dtype));
    group().reduce(buffers, last_, options).wait();
    for (const Buffer& buffer : buffers) {
      const auto all = terms(1, 3001, buffer.dtype);
      const Values got = machine().read(buffer);
      EXPECT_TRUE(rank_ == last_ ? is_reduction(got, all, buffer.dtype, options, exact() || options.deterministic)
                                 : same(got, all[self_]));
    }
  }
}

// The buffers are too large for MPI to send without a matching receive, so plain sends round the ring would deadlock.
TEST_P(Exchanges, SendRecvGoesRoundARingAndMatchesPlainCalls) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const int next = (rank_ + 1) % size_;
  const int previous = (rank_ + last_) % size_;
  const auto own = [&](int count, DType dtype) {
    return machine().buffer(Values(static_cast<std::size_t>(count), rank_), dtype);
  };
  const std::vector<Buffer> sent{own(20'000, DType::f32), own(5, DType::i8)};
  const std::vector<Buffer> received{own(20'000, DType::f32), own(5, DType::i8)};
  group().send_recv({{sent[0], next}, {sent[1], next}}, {{received[0], previous}, {received[1], previous}}).wait();
  for (const Buffer& buffer : received) EXPECT_EQ(machine().read(buffer), Values(buffer.count, previous));

  if (rank_ == 0) group().send_recv({{received[0], 1}, {received[1], 1}}, {}).wait();
  if (rank_ != 1) return;
  group().recv(sent, 0).wait();
  for (const Buffer& buffer : sent) EXPECT_EQ(machine().read(buffer), Values(buffer.count, last_));
}

TEST_P(Exchanges, BadListsAreRejected) {
  const std::vector<Buffer> list = for_each_rank([](int) { return Values(4); }, true);
  EXPECT_TRUE(throws<UsageError>([&] { group().allgatherv(list[0], {}); }, {"0 outputs for"}));
  EXPECT_TRUE(throws<UsageError>([&] { group().allgatherv(machine().buffer({1}), list); }, {"passes to itself"}));
  EXPECT_TRUE(
      throws<UsageError>([&] { group().allgatherv(machine().buffer(Values(4), DType::f16), list); }, {"one type"}));
  EXPECT_TRUE(throws<UsageError>([&] { group().gather(list[0], list, size_); }, {"no rank"}));
  EXPECT_TRUE(throws<UsageError>([&] { group().send_recv({{list[0], rank_}}, {}); }, {"is this rank"}));
  EXPECT_TRUE(size_ == 1 || throws<UsageError>([&] { group().alltoallv(list, list); }, {"overlaps"}));
}

GRADSYNC_RUN_ON(Exchanges, all_setups());

}  // namespace
}  // namespace gradsync::test
