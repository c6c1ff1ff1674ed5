// The host backend with more ranks than the suites have: its results, and how its costs grow.
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>

#include "comm/host/shm/shared_memory.hpp"
#include "tests/comm/host/thread_ranks.hpp"
#include "tests/support/numbers.hpp"
#include "tests/support/scarcity.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

using detail::Slice;

std::vector<std::uint64_t> hosts_of(std::size_t hosts, std::size_t ranks_each = 1) {
  std::vector<std::uint64_t> ids(hosts * ranks_each);
  for (std::size_t rank = 0; rank < ids.size(); ++rank) ids[rank] = rank / ranks_each;
  return ids;
}

void run_on_backend(const ProcessGroup& group, decltype(detail::Operation::body) body) {
  detail::Backend& backend = detail::Access::backend(group);
  backend.synchronize(backend.submit({.label = {"test"}, .body = std::move(body)}));
}

/// Reduce-scatters the shards of the buffers as a sharded Reducer does, and then gathers them.
void reduce_by_shards(const ProcessGroup& group, const detail::op::Reduction& reduction) {
  detail::op::ReduceScatter scatter{reduction, detail::Partition::shards(), {}, true};
  for (const Buffer& buffer : reduction.buffers) {
    scatter.outputs.push_back(
        Slice::of(buffer, static_cast<std::size_t>(group.size()), static_cast<std::size_t>(group.rank())));
  }
  run_on_backend(group, scatter);
  run_on_backend(group, detail::op::AllgatherShards{reduction.dtype, reduction.buffers});
}

/// The parameter has a letter for each rank, which names its host. The rounds are small, so little data needs several.
class HostLayouts : public testing::TestWithParam<std::string> {
 protected:
  static constexpr std::array<std::size_t, 3> kCounts{0, 1, 4500};

  /// Sums of these whole numbers are exact in f32 in any order, and are not in 16 bits.
  std::vector<Values> whole_terms(std::size_t count) const {
    std::vector<Values> terms(ranks_.size(), Values(count));
    for (std::size_t rank = 0; rank < terms.size(); ++rank) {
      for (std::size_t i = 0; i < count; ++i) terms[rank][i] = static_cast<double>(detail::mix(rank, i) % 256);
    }
    return terms;
  }

  /// Reduces `terms`, cut into two buffers, by an allreduce and by shards. Calls `check` on each result.
  template <class Check>
  void reduce_both_ways(const std::vector<Values>& terms, const detail::op::Reduction& reduction, Check check) {
    const DType dtype = reduction.dtype;
    const std::size_t count = terms[0].size();
    std::vector<std::vector<std::byte>> encoded(terms.size());
    std::ranges::transform(terms, encoded.begin(), [&](const Values& own) { return encode(own, dtype); });
    for (const bool sharded : {false, true}) {
      auto data = encoded;
      ranks_.run([&](const ProcessGroup& group, std::size_t rank) {
        const Buffer all{data[rank].data(), count, dtype};
        detail::op::Allreduce own{reduction};
        own.buffers = {detail::part_of(all, 0, count / 30), detail::part_of(all, count / 30, count - (count / 30))};
        sharded ? reduce_by_shards(group, own) : run_on_backend(group, own);
      });
      EXPECT_TRUE(check(decode(data[0], dtype))) << count << " of " << name_of(dtype) << ", sharded: " << sharded;
      EXPECT_TRUE(std::ranges::all_of(data, [&](const auto& own) { return own == data[0]; }));
    }
  }

  void expect_reference(const std::vector<Values>& terms, DType dtype, const ReduceOptions& options) {
    const Values expected = reference(terms, dtype, options);
    reduce_both_ways(terms, {.dtype = dtype, .arithmetic = {options.op, options.scale, options.deterministic}},
                     [&](const Values& got) { return same(got, expected); });
  }

  ThreadRanks ranks_{{GetParam().begin(), GetParam().end()}, {.staging_bytes = 2048, .round_bytes = 8192}};
};

TEST_P(HostLayouts, ReductionsAreRoundedOnce) {
  for (const std::size_t count : kCounts) {
    const auto terms = whole_terms(count);
    expect_reference(terms, DType::bf16, {.op = ReduceOp::mean, .scale = -3});
    expect_reference(terms, DType::f64, {.op = ReduceOp::sum});
    expect_reference(terms, DType::u8, {.op = ReduceOp::max});
  }
}

TEST_P(HostLayouts, DeterministicGivesTheReferenceBits) {
  for (const std::size_t count : {2U, 2100U}) {
    std::vector<Values> terms(ranks_.size());
    for (std::size_t rank = 0; rank < terms.size(); ++rank) terms[rank] = random_values(rank, count, DType::f32);
    expect_reference(terms, DType::f32, {.op = ReduceOp::mean, .deterministic = true});
  }
}

TEST_P(HostLayouts, WeightsAndWireTypes) {
  Values weights(ranks_.size());
  std::iota(weights.begin(), weights.end(), 0);
  Values with_total = weights;
  with_total.push_back(std::accumulate(weights.begin(), weights.end(), 0.0));
  for (const std::size_t count : {1U, 1100U}) {
    auto terms = whole_terms(count);
    const Values expected = weighted_reference(terms, weights, DType::f32);
    reduce_both_ways(terms, {.arithmetic = {ReduceOp::mean}, .weights = with_total.data()},
                     [&](const Values& got) { return same(got, expected); });
    // A sum of these would overflow in f16.
    for (Values& own : terms) std::ranges::transform(own, own.begin(), [](double term) { return term * 256; });
    reduce_both_ways(terms, {.arithmetic = {.op = ReduceOp::mean, .wire = DType::f16}}, [&](const Values& got) {
      return is_reduction(got, terms, DType::f16, {.op = ReduceOp::mean}, false);
    });
  }
}

TEST_P(HostLayouts, AllgatherAndReduceScatterOfBlocks) {
  for (const std::size_t count : {0U, 1U, 601U}) {
    ranks_.run([&](const ProcessGroup& group, std::size_t rank) {
      std::vector<std::int32_t> expected(count * ranks_.size());
      std::iota(expected.begin(), expected.end(), 1);
      std::vector<std::int32_t> own(count);
      std::iota(own.begin(), own.end(), static_cast<std::int32_t>(1 + (rank * count)));
      std::vector<std::int32_t> all(expected.size());
      const Buffer whole{all.data(), all.size(), DType::i32};
      group.allgather(Buffer{own.data(), count, DType::i32}, whole).wait();
      EXPECT_EQ(all, expected);
      std::vector<std::int32_t> sums(count);
      group.reduce_scatter(whole, Buffer{sums.data(), count, DType::i32}).wait();
      for (std::int32_t& term : own) term *= group.size();
      EXPECT_EQ(sums, own);
      EXPECT_EQ(all, expected);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Threads, HostLayouts,
                         testing::Values("abcde", "abcdefg", "abcdefghijklmnopq", "aabbccddeeff", "abcdeabcdeabc",
                                         "aaaaab"),
                         [](const auto& tested) { return tested.param; });

enum class Measured : std::uint8_t { allreduce, deterministic, reduce_scatter, deterministic_scatter, allgather };

/// `count` is that of the whole array, with all ranks' blocks.
std::vector<Traffic> traffic_of(ThreadRanks& ranks, Measured what, std::size_t count, DType dtype = DType::f32) {
  return ranks.run([&](const ProcessGroup& group, std::size_t rank) {
    std::vector<std::byte> data(count * size_of(dtype));
    const Buffer all{data.data(), count, dtype};
    const Buffer own = detail::Partition::blocks().part(0, all, ranks.size(), rank);
    const ReduceOptions options{.deterministic =
                                    what == Measured::deterministic || what == Measured::deterministic_scatter};
    if (what == Measured::allgather) return group.allgather(own, all).wait();
    (what <= Measured::deterministic ? group.allreduce(all, options) : group.reduce_scatter(all, own, options)).wait();
  });
}

void expect_at_most(const std::vector<Traffic>& traffic, std::size_t messages, std::size_t peers, std::size_t bytes) {
  for (const Traffic& own : traffic) {
    ASSERT_LE(own.messages, messages);
    ASSERT_LE(own.peers.size(), peers);
    ASSERT_LE(own.bytes, bytes);
  }
}

// 64 members take three steps with three messages each. Those that wrap around the array are cut in two.
TEST(HostGrowth, MessagesAndPeersAreLogarithmicAndLargeDataIsSentOnce) {
  constexpr std::size_t kCount = 16384;
  constexpr std::size_t kOthersBytes = kCount * sizeof(float) * 63 / 64;
  ThreadRanks ranks(hosts_of(64));
  expect_at_most(traffic_of(ranks, Measured::allreduce, 1), 9, 15, 63 * sizeof(float));
  expect_at_most(traffic_of(ranks, Measured::deterministic, 1), 9, 15, 63 * sizeof(float));
  expect_at_most(traffic_of(ranks, Measured::deterministic_scatter, 64), 9, 15, sizeof(float) * 63 * 64);
  expect_at_most(traffic_of(ranks, Measured::allreduce, kCount), 25, 15, 2 * kOthersBytes);
  expect_at_most(traffic_of(ranks, Measured::reduce_scatter, kCount), 10, 15, kOthersBytes);
  expect_at_most(traffic_of(ranks, Measured::allgather, kCount), 15, 15, kOthersBytes);
  // Partial sums of 16-bit terms travel in f32, which costs an eighth more here.
  expect_at_most(traffic_of(ranks, Measured::allreduce, kCount, DType::bf16), 25, 15, kOthersBytes * 9 / 8);
}

TEST(HostGrowth, TwoHostsSendHalfOfTheDataInEachHalfOfAnAllreduce) {
  ThreadRanks ranks(hosts_of(2));
  expect_at_most(traffic_of(ranks, Measured::allreduce, 1024, DType::bf16), 2, 1, 2048);
  expect_at_most(traffic_of(ranks, Measured::reduce_scatter, 1024, DType::bf16), 1, 1, 1024);
  expect_at_most(traffic_of(ranks, Measured::allgather, 1024, DType::bf16), 1, 1, 1024);
}

TEST(HostGrowth, AShardCrossesTheNetworkOnceForEachHost) {
  constexpr std::size_t kShard = 256;
  ThreadRanks ranks(hosts_of(3, 4));
  const auto traffic = ranks.run([&](const ProcessGroup& group, std::size_t /*rank*/) {
    std::vector<float> data(kShard * ranks.size());
    reduce_by_shards(group, {.buffers = {{data.data(), data.size()}}});
  });
  // In each of the two operations, a rank sends one shard to each other host.
  expect_at_most(traffic, 4, 2, 4 * kShard * sizeof(float));
}

TEST(HostGrowth, NoRankSucceedsIfOneHasAnotherCount) {
  ThreadRanks ranks(hosts_of(6));
  ranks.run([&](const ProcessGroup& group, std::size_t rank) {
    float term = 0;
    detail::op::ReduceScatter scatter{
        {.buffers = {{&term, rank == 3 ? 1U : 0U}}}, detail::Partition::shards(), {}, true};
    scatter.outputs = {Slice::of(scatter.buffers[0], ranks.size(), rank)};
    detail::Backend& backend = detail::Access::backend(group);
    const detail::Ticket ticket = backend.submit({.label = {"test"}, .body = scatter});
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    EXPECT_FALSE(backend.done(ticket));
    group.abort("the test is over");
    EXPECT_TRUE(throws<GroupError>([&] { backend.synchronize(ticket); }));
  });
}

// A large mapping tends to take the place of the small ones that were released before it.
TEST(HostGrowth, AnAllocationIsFoundWhereReleasedOnesWere) {
  using detail::host::SharedMemory;
  std::array<Mailbox, 1> mailbox;
  const auto host_ids = hosts_of(1);
  CountingTransport transport(mailbox, 0, host_ids);
  const auto context = detail::Context::make(0, 1, Device::host(), std::chrono::minutes(1), {});
  detail::host::SharedAllocations allocations;
  std::vector<std::shared_ptr<SharedMemory>> held;
  const auto add = [&](std::size_t size_bytes) {
    std::error_code error;
    held.push_back(SharedMemory::map(transport, size_bytes, SharedMemory::Use::library, context.wait({"map"}), error));
    allocations.add(held.back(), 0);
  };
  for (int i = 0; i < 9; ++i) add(4096);
  held.resize(2);
  add(std::size_t{6} << 20);
  for (const auto& memory : held) {
    std::byte* last = memory->part(0) + memory->part_bytes() - 1;
    EXPECT_EQ(allocations.find({memory->part(0), memory->part_bytes(), DType::u8}), memory);
    EXPECT_EQ(allocations.find({last, 1, DType::u8}), memory);
    EXPECT_EQ(allocations.find({last, 2, DType::u8}), nullptr);
  }
  EXPECT_EQ(allocations.find({&transport, 1, DType::u8}), nullptr);
}

/// Waits for up to 20 s until the process has `expected` workers.
bool worker_threads_become(int expected) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    int workers = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      workers += name == "gradsync-worker" ? 1 : 0;
    }
    if (workers == expected) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return false;
}

TEST(HostGrowth, AnIdleSplitHasNoWorker) {
  ThreadRanks(hosts_of(1)).run([](const ProcessGroup& group, std::size_t /*rank*/) {
    const auto part = group.split(0);
    const auto starved = group.split(0);
    if (!part || !starved) FAIL();
    EXPECT_TRUE(worker_threads_become(1));
    float value = 1;
    // Only the worker can finish an operation that nobody waits for.
    const auto double_value = [&] {
      const Work work = part->allreduce(Buffer{&value, 1}, {.scale = 2});
      while (!work.done()) std::this_thread::yield();
    };
    double_value();
    EXPECT_TRUE(worker_threads_become(1));
    double_value();
    EXPECT_EQ(value, 4);

    const NoMoreThreads no_more;
    EXPECT_TRUE(blames({0}, [&] { starved->barrier(); }, {"cannot start the thread"}));
    group.barrier();
  });
}

}  // namespace
}  // namespace gradsync::test
