// What a step asks of CUDA and NCCL, as the simulated device counts it, and the options that tune that.
#include <gradsync/gradsync.h>

#include <future>

#include <gradsync/nccl.hpp>

#include "tests/reducer/backward.hpp"
#include "tests/sim/sim.hpp"
#include "tests/support/memory_store.hpp"

namespace gradsync::test {
namespace {

using sim::Counts;

class NcclCosts : public testing::Test {
 protected:
  static constexpr int kSize = 2;

  template <class Body>
  static void on_both(Body body) {
    auto other = std::async(std::launch::async, body, 1);
    body(0);
    other.get();
  }

  /// Rank 0's counts before a steady step of two buckets, each of 150 gradients, and after it.
  static std::pair<Counts, Counts> around_a_step(ReducerOptions options, NcclOptions nccl = {}) {
    const Store store = memory_store();
    options.first_bucket_bytes = options.bucket_bytes = std::size_t{150} * 64 * sizeof(float);
    std::pair<Counts, Counts> counts;
    on_both([&](int rank) {
      NcclOptions own = nccl;
      own.device = rank;
      Machine machine(Device::cuda(rank));
      Backward backward(make_nccl_group(store, rank, kSize, own), machine,
                        parameters_of(std::vector<std::int64_t>(300, 64)), options);
      for (int step = 0; step < 3; ++step) {
        for (ParameterId id = 0; id < 300; id += 299) machine.write(backward.gradient(id), Values(64, rank));
        if (rank == 0) counts.first = sim::counts(0);
        backward->begin();
        for (ParameterId id = 300; id-- > 0;) backward.mark(id);
        const Step done = backward->finish();
        if (rank == 0) counts.second = sim::counts(0);
        done.synchronize();
        EXPECT_TRUE(backward->shard(0).count == 0 || backward.holds(done, 0, 0.5));
      }
    });
    return counts;
  }
};

std::uint64_t during(const std::pair<Counts, Counts>& counts, std::uint64_t Counts::* counter) {
  return counts.second.*counter - counts.first.*counter;
}

TEST_F(NcclCosts, ABucketOfViewsIsOneCallOnAnUrgentStreamAndThreeEvents) {
  const auto counts = around_a_step({}, {.register_memory = false});
  EXPECT_EQ(during(counts, &Counts::nccl_launches), 2U);
  EXPECT_EQ(during(counts, &Counts::nccl_calls), 2U);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 2U);
  EXPECT_EQ(during(counts, &Counts::nccl_calls_without_priority), 0U);
  EXPECT_EQ(during(counts, &Counts::kernel_launches), 0U);
  EXPECT_EQ(during(counts, &Counts::event_records), 6U);
  EXPECT_EQ(during(counts, &Counts::event_waits), 3U);
  EXPECT_EQ(during(counts, &Counts::events_created), 0U);
  EXPECT_EQ(counts.second.windows, sim::counts(0).windows);
}

TEST_F(NcclCosts, AnNcclThatCannotAbortItsSymmetricKernelsGetsNoWindow) {
  const int usual = sim::nccl_version.exchange(22809);
  const auto counts = around_a_step({});
  sim::nccl_version = usual;
  EXPECT_EQ(counts.second.windows, sim::counts(0).windows);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 2U);
}

TEST_F(NcclCosts, ARegisteredArenaIsScaledAndSummedAndThenDeregistered) {
  const Counts before = sim::counts(0);
  const auto counts = around_a_step({});
  EXPECT_EQ(counts.second.windows, before.windows + 1);
  EXPECT_EQ(during(counts, &Counts::nccl_calls), 2U);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 0U);
  EXPECT_EQ(during(counts, &Counts::kernel_launches), 2U);
  EXPECT_EQ(sim::counts(0).windows, before.windows);
  EXPECT_EQ(sim::counts(0).live_allocations, before.live_allocations);
}

TEST_F(NcclCosts, PackingIsOneKernelEachWayWhoseTableIsUploadedOnce) {
  const Counts before = sim::counts(0);
  for (const ReducerOptions& options : {ReducerOptions{.storage = Storage::staged},
                                        {.storage = Storage::staged, .wire_dtype = DType::bf16},
                                        {.storage = Storage::staged, .sharded = true, .wire_dtype = DType::f16}}) {
    const auto counts = around_a_step(options);
    EXPECT_EQ(during(counts, &Counts::nccl_calls), 2U);
    EXPECT_EQ(during(counts, &Counts::kernel_launches), 4U);
    EXPECT_EQ(during(counts, &Counts::copies), 0U);
    EXPECT_EQ(during(counts, &Counts::allocations), 0U);
  }
  EXPECT_EQ(sim::counts(0).live_allocations, before.live_allocations);
}

TEST_F(NcclCosts, InplaceRangesAreOneLaunch) {
  EXPECT_EQ(during(around_a_step({.storage = Storage::inplace}), &Counts::nccl_launches), 2U);
}

TEST_F(NcclCosts, LimitsReachNcclAndTheKernels) {
  EXPECT_EQ(during(around_a_step({.storage = Storage::staged}), &Counts::wide_launches), 4U);
  const Counts before = sim::counts(0);
  const auto counts = around_a_step({.storage = Storage::staged},
                                    {.min_ctas = 2, .max_ctas = 5, .max_kernel_blocks = sim::kNarrowGrid});
  EXPECT_EQ(during(counts, &Counts::wide_launches), 0U);
  // The group's communicator and the Reducer's.
  EXPECT_EQ(counts.second.ctas_allowed - before.ctas_allowed, 10U);
  EXPECT_EQ(during(around_a_step({}, {.min_ctas = 2}), &Counts::nccl_launches), 2U);
  EXPECT_TRUE(throws<UsageError>(
      [] { make_nccl_group(memory_store(), 0, 1, {.device = 0, .min_ctas = 9, .max_ctas = 3}); }, {"min_ctas"}));
}

TEST_F(NcclCosts, BlockingLaunchesAreNeverPolled) {
  EXPECT_EQ(during(around_a_step({}, {.blocking_launches = true}), &Counts::in_progress), 0U);
}

TEST_F(NcclCosts, SmallBuffersAreBroadcastAsOne) {
  const Store store = memory_store();
  on_both([&](int rank) {
    const ProcessGroup group = make_nccl_group(store, rank, kSize, {.device = rank});
    Machine machine(group.device());
    std::vector<Buffer> buffers(50);
    for (Buffer& buffer : buffers) buffer = machine.buffer({1.0 + rank});
    const std::uint64_t before = sim::counts(rank).nccl_calls;
    group.broadcast(buffers, 1).wait();
    EXPECT_EQ(sim::counts(rank).nccl_calls - before, 1U);
    EXPECT_EQ(machine.read(buffers[49]), Values{2});
  });
}

TEST_F(NcclCosts, AGroupStartsFromAStoreWrittenInC) {
  Store store = memory_store();
  const gradsync_store in_c{sizeof(in_c), &store,
                            [](void* context, const char* key, const char* value) {
                              static_cast<Store*>(context)->set(key, value);
                              return 0;
                            },
                            [](void* context, const char* key, char* value, std::size_t capacity) {
                              const auto found = static_cast<Store*>(context)->get(key);
                              if (found) value[found->copy(value, capacity - 1)] = '\0';
                              return found ? 1 : 0;
                            }};
  on_both([&](int rank) {
    gradsync_group* group = nullptr;
    ASSERT_EQ(gradsync_nccl_group_from_store(&in_c, rank, kSize, rank, nullptr, &group), GRADSYNC_OK)
        << gradsync_error_message();
    EXPECT_EQ(gradsync_barrier(group, nullptr), GRADSYNC_OK);
    gradsync_group_destroy(group);
  });
}

}  // namespace
}  // namespace gradsync::test
