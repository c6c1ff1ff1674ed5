#include <cmath>
#include <thread>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

// 1024 floats fill exactly one round of the `small_rounds` setups, so that count is a boundary case.
constexpr std::array<std::size_t, 4> kCounts{0, 5, 1024, 3001};

class Group : public OnEveryRank {
 protected:
  static Values concatenated(const std::vector<Values>& blocks) {
    Values whole;
    for (const Values& block : blocks) whole.insert(whole.end(), block.begin(), block.end());
    return whole;
  }
};

TEST_P(Group, ReportsItsRankWorldSizeBackendAndDevice) {
  EXPECT_EQ(group().rank(), rank_);
  EXPECT_EQ(group().size(), size_);
  EXPECT_TRUE(std::string_view(GetParam().name).starts_with(group().backend()));
  EXPECT_EQ(group().device().is_host(), !GetParam().on_device);
}

TEST_P(Group, BroadcastsFromEveryRoot) {
  for (int root = 0; root < size_; ++root) {
    std::vector<Buffer> buffers;
    buffers.reserve(kCounts.size());
    for (const std::size_t count : kCounts) buffers.push_back(machine().buffer(terms(count, count)[self_]));
    group().broadcast(buffers, root).wait();
    for (const Buffer& b : buffers)
      EXPECT_TRUE(same(machine().read(b), terms(b.count, b.count)[static_cast<std::size_t>(root)]));
  }
}

TEST_P(Group, AllgathersOutOfPlaceAndInPlace) {
  for (const std::size_t count : kCounts) {
    const auto all = terms(count, count, DType::i32);
    const Buffer out_of_place = machine().buffer(Values(count * ranks_), DType::i32);
    const Buffer in_place = machine().buffer(Values(count * ranks_), DType::i32);
    const Buffer own_block = part(in_place, self_ * count, count);
    machine().write(own_block, all[self_]);
    group().allgather({machine().buffer(all[self_], DType::i32), own_block}, {out_of_place, in_place}).wait();
    EXPECT_TRUE(same(machine().read(out_of_place), concatenated(all)));
    EXPECT_TRUE(same(machine().read(in_place), concatenated(all)));
  }
}

TEST_P(Group, ExchangesAllToAll) {
  for (const std::size_t count : kCounts) {
    std::vector<Values> sent;
    sent.reserve(ranks_);
    for (std::size_t to = 0; to < ranks_; ++to) sent.push_back(terms(to, count)[self_]);
    const Buffer output = machine().buffer(Values(count * ranks_));
    group().alltoall(machine().buffer(concatenated(sent)), output).wait();
    EXPECT_TRUE(same(machine().read(output), concatenated(terms(self_, count))));
  }
}

TEST_P(Group, PassesMessagesRoundARing) {
  const int next = (rank_ + 1) % size_;
  const int previous = (rank_ + size_ - 1) % size_;
  if (size_ == 1) {
    EXPECT_TRUE(throws<UsageError>([&] { group().send(machine().buffer({1}), 0); }, {"this rank"}));
    return;
  }
  for (const std::size_t count : kCounts) {
    const Buffer out = machine().buffer(terms(count, count)[self_]);
    const Buffer in = machine().buffer(Values(count));
    if (rank_ == 0) group().send(out, next);
    const Work received = group().recv(in, previous);
    (rank_ == 0 ? received : group().send(out, next)).wait();
    EXPECT_TRUE(same(machine().read(in), terms(count, count)[static_cast<std::size_t>(previous)]));
  }
}

TEST_P(Group, RunsOperationsInTheOrderIssued) {
  const Buffer value = machine().buffer({static_cast<double>(rank_ + 1)}, DType::f64);
  const Work first = group().broadcast(value, size_ - 1);
  group().allreduce(value);
  const Work last = group().allreduce(value, {.scale = 2});
  last.synchronize();
  EXPECT_TRUE(first.done() && last.done());
  EXPECT_TRUE(same(machine().read(value), {2.0 * size_ * size_ * size_}));
}

TEST_P(Group, BarrierWaitsForTheLastRank) {
  const auto start = std::chrono::steady_clock::now();
  world::barrier();
  if (rank_ == size_ - 1) std::this_thread::sleep_for(100ms);
  group().barrier();
  EXPECT_GE(std::chrono::steady_clock::now() - start, 100ms);
}

TEST_P(Group, SplitsByColorAndKey) {
  const int color = rank_ == 1 ? -1 : rank_ % 2;
  const std::optional<ProcessGroup> part = group().split(color, -rank_);
  ASSERT_EQ(part.has_value(), color >= 0);
  if (!part) return;
  Values members;
  for (int rank = size_ - 1; rank >= 0; --rank) {
    if (rank != 1 && rank % 2 == color) members.push_back(rank);
  }
  const Buffer gathered = machine().buffer(Values(members.size()));
  part->allgather(machine().buffer({static_cast<double>(rank_)}), gathered).wait();
  EXPECT_TRUE(same(machine().read(gathered), members));
}

TEST_P(Group, AnAllocationIsZeroedAlignedAndOutlivesItsGroup) {
  const Allocation allocation = new_group().allocate(4000);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(allocation.data()) % 256, 0U);
  const Buffer buffer = allocation.as(DType::f32);
  EXPECT_TRUE(same(machine().read(buffer), Values(1000)));
  machine().write(buffer, Values(1000, 3));
  group().allreduce(buffer).wait();
  EXPECT_TRUE(same(machine().read(buffer), Values(1000, 3.0 * size_)));
}

TEST_P(Group, RejectsBadArgumentsAndStaysUsable) {
  const ProcessGroup& g = group();
  const Buffer good = machine().buffer(Values(4 * ranks_, 1));
  const Buffer integers = machine().buffer(Values(4), DType::i32);
  const auto with = [&](void* data, std::size_t count) { return Buffer{data, count, DType::f32, g.device()}; };
  EXPECT_TRUE(throws<UsageError>([&] { g.allreduce(with(nullptr, 4)); }, {"allreduce", "null"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allreduce(with(static_cast<char*>(good.data) + 1, 1)); }, {"not aligned"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allreduce(with(good.data, SIZE_MAX / 2)); }, {"more than any memory"}));
  EXPECT_TRUE(
      throws<UsageError>([&] { g.allreduce(Buffer{good.data, 1, DType::f32, Device::cuda(99)}); }, {"CUDA device 99"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allreduce(integers, {.op = ReduceOp::mean}); }, {"i32"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allreduce(good, {.scale = std::nan("")}); }, {"scale"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allreduce({good, part(good, 3, 1)}); }, {"allreduce", "overlap"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.broadcast(good, size_); }, {"broadcast", "no rank"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allgather(part(good, 0, 3), good); }, {"allgather", "does not fit"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.allgather(integers, good); }, {"i32", "f32"}));
  EXPECT_TRUE(throws<UsageError>([&] { g.alltoall(good, good); }, {"overlaps"}));
  EXPECT_TRUE(throws<UsageError>([&] { return g.allocate(SIZE_MAX); }, {"allocate"}));
  g.allreduce(good).wait();
  EXPECT_TRUE(same(machine().read(good), Values(4 * ranks_, size_)));
}

GRADSYNC_RUN_ON(Group, all_setups());

}  // namespace
}  // namespace gradsync::test
