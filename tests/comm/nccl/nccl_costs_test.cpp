// Counts the CUDA and NCCL calls of a step on the simulated device, and tests the options that change those counts.
#include <gradsync/gradsync.h>

#include "tests/comm/nccl/nccl_fixture.hpp"
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

using sim::Counts;

class NcclCosts : public NcclFixture {
 protected:
  static constexpr int kSize = 2;

  template <class Body>
  static void on_both(Body body) {
    on_each_rank(body, kSize);
  }

  /// Returns rank 0's counts before and after a steady-state step of two buckets with 150 gradients each.
  static std::pair<Counts, Counts> around_a_step(ReducerOptions options, NcclOptions nccl = {}, int size = kSize) {
    const Store store = memory_store();
    options.first_bucket_bytes = options.bucket_bytes = std::size_t{150} * 64 * sizeof(float);
    std::pair<Counts, Counts> counts;
    const auto run_rank = [&](int rank) {
      NcclOptions own = nccl;
      own.device = rank;
      Machine machine(Device::cuda(rank));
      Backward backward(make_nccl_group(store, rank, size, own), machine,
                        parameters_of(std::vector<std::int64_t>(300, 64)), options);
      for (int step = 0; step < 3; ++step) {
        for (ParameterId id = 0; id < 300; id += 299) machine.write(backward.gradient(id), Values(64, rank));
        if (rank == 0) counts.first = sim::counts(0);
        backward->begin();
        for (ParameterId id = 300; id-- > 0;) backward.mark(id);
        const Step done = backward->finish();
        if (rank == 0) counts.second = sim::counts(0);
        done.synchronize();
        EXPECT_TRUE(backward->shard(0).count == 0 || backward.holds(done, 0, (size - 1) / 2.0));
      }
    };
    on_each_rank(run_rank, size);
    return counts;
  }
};

std::uint64_t during(const std::pair<Counts, Counts>& counts, std::uint64_t Counts::* counter) {
  return counts.second.*counter - counts.first.*counter;
}

/// A step's token costs three kernels: one computes it, one checks it, and one zeroes the gradients if it is wrong.
constexpr std::uint64_t kTokenKernels = 3;

TEST_F(NcclCosts, ABucketOfViewsIsOneInlineCallOnAHighPriorityStream) {
  const auto counts = around_a_step({}, {.register_memory = false});
  EXPECT_EQ(during(counts, &Counts::nccl_launches), 2U + 1);
  EXPECT_EQ(during(counts, &Counts::nccl_calls), 2U + 1);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 2U);
  EXPECT_EQ(during(counts, &Counts::nccl_calls_without_priority), 0U);
  EXPECT_EQ(during(counts, &Counts::nccl_launches_off_thread), 0U);
  EXPECT_EQ(during(counts, &Counts::in_progress), 0U);
  EXPECT_EQ(during(counts, &Counts::kernel_launches), kTokenKernels);
  EXPECT_EQ(during(counts, &Counts::event_records), 3U);
  EXPECT_LE(during(counts, &Counts::event_waits), 3U);
  EXPECT_EQ(during(counts, &Counts::events_created), 0U);
  EXPECT_EQ(counts.second.windows, sim::counts(0).windows);
}

TEST_F(NcclCosts, OnlyUnusedParametersAddTheUsedMap) {
  EXPECT_EQ(during(around_a_step({.find_unused_parameters = true}), &Counts::nccl_launches), 2U + 2);
}

TEST_F(NcclCosts, BucketsAreTimedWithoutHostFunctions) {
  EXPECT_EQ(during(around_a_step({.record_timings = true}), &Counts::host_functions), 0U);
}

TEST_F(NcclCosts, AGroupAndItsReducersShareOneCommunicator) {
  const std::uint64_t before = sim::counts(0).communicators;
  on_both([&](int rank) {
    const ProcessGroup group = join(rank, kDefaultTimeout, kSize);
    const Reducer first(group, parameters_of({4}));
    const Reducer second(group, parameters_of({4}));
  });
  EXPECT_EQ(sim::counts(0).communicators, before + 1);
}

TEST_F(NcclCosts, NoHookConnectsBeforeOrAfterRebuildingBuckets) {
  on_both([&](int rank) {
    Machine machine(Device::cuda(rank));
    // The initial buckets are 1 KiB and 4.1 MiB. Rebuilding them adds one of 100 KiB, which is in another of NCCL's
    // size classes.
    Backward backward(join(rank, kDefaultTimeout, kSize), machine, parameters_of({25'600, 1 << 20, 256}),
                      {.first_bucket_bytes = 1, .bucket_bytes = 8 << 20});
    for (int step = 0; step < 2; ++step) {
      backward->begin();
      const Counts before = sim::counts(rank);
      for (const ParameterId id : {0U, 2U, 1U}) backward.mark(id);
      EXPECT_EQ(sim::counts(rank).connections, before.connections);
      EXPECT_EQ(sim::counts(rank).nccl_launches_off_thread, before.nccl_launches_off_thread);
      backward->finish().synchronize();
    }
  });
}

TEST_F(NcclCosts, NoHookOfADeterministicReducerConnects) {
  on_both([&](int rank) {
    Machine machine(Device::cuda(rank));
    Backward backward(join(rank, kDefaultTimeout, kSize), machine, parameters_of({256}), {.deterministic = true});
    const std::uint64_t before = sim::counts(rank).connections;
    backward.pass(1).synchronize();
    EXPECT_EQ(sim::counts(rank).connections, before);
  });
}

TEST_F(NcclCosts, AListIsSentInOneLaunchBetweenItsTwoChecks) {
  on_both([&](int rank) {
    const ProcessGroup group = join(rank, kDefaultTimeout, kSize);
    Machine machine(group.device());
    std::vector<Buffer> buffers(50);
    for (Buffer& buffer : buffers) buffer = machine.buffer({1.0 + rank});
    const std::uint64_t before = sim::counts(rank).nccl_launches;
    (rank == 0 ? group.send(buffers, 1) : group.recv(buffers, 0)).wait();
    EXPECT_EQ(sim::counts(rank).nccl_launches - before, 3U);
    EXPECT_EQ(machine.read(buffers[49]), Values{1});
  });
}

// With `staged` storage and a window, a rank that left an f16 gradient unused would gather into the window, so NCCL
// would pick a different kernel on that rank than on the others.
TEST_F(NcclCosts, ThePackedModesHaveNoWindow) {
  on_both([&](int rank) {
    const ProcessGroup group = join(rank, kDefaultTimeout, kSize);
    const std::uint64_t before = sim::counts(rank).windows;
    const Reducer half(group, {{"w", {8}, DType::f16}}, {.storage = Storage::staged});
    const Reducer widened(group, {{"w", {8}, DType::bf16}}, {.storage = Storage::staged, .wire_dtype = DType::f32});
    const Reducer sharded(group, {{"w", {8}}}, {.sharded = true});
    EXPECT_EQ(sim::counts(rank).windows, before);
  });
}

TEST_F(NcclCosts, AReduceScatterWithAMeanIsOneCollectiveAndTakesNoMemory) {
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank);
    Machine machine(group.device());
    const Buffer input = machine.buffer(Values(300, 3.0 * rank));
    const Buffer output = machine.buffer(Values(100));
    const Counts before = sim::counts(rank);
    group.reduce_scatter(input, output, {.op = ReduceOp::mean}).wait();
    const Counts after = sim::counts(rank);
    // One call is the reduce-scatter. The other two compare the ranks' collectives and sum the token.
    EXPECT_EQ(after.nccl_calls - before.nccl_calls, 3U);
    EXPECT_EQ(after.device_bytes, before.device_bytes);
    EXPECT_EQ(after.nccl_device_bytes, before.nccl_device_bytes);
    EXPECT_EQ(machine.read(output), Values(100, 3));
  });
}

TEST_F(NcclCosts, TheComparisonIsOffOnlyIfAllRanksTurnItOff) {
  for (const bool one_compares : {false, true}) {
    const Store store = memory_store();
    on_both([&](int rank) {
      const ProcessGroup group =
          make_nccl_group(store, rank, kSize, {.device = rank, .compare_collectives = one_compares && rank == 1});
      Machine machine(group.device());
      const std::uint64_t before = sim::counts(rank).nccl_launches;
      group.allreduce(machine.buffer({1})).synchronize();
      EXPECT_EQ(sim::counts(rank).nccl_launches - before, one_compares ? 3U : 1U);
    });
  }
}

TEST_F(NcclCosts, ANullWindowOrAGpuWithoutMulticastNeedsNoScalingKernel) {
  const sim::Setting no_windows(sim::symmetric_memory, false);
  EXPECT_EQ(during(around_a_step({}), &Counts::nccl_averages), 2U);
  EXPECT_EQ(during(around_a_step({}, {}, 3), &Counts::nccl_averages), 0U) << "the switch sums";
  const sim::Setting no_switch(sim::multicast, false);
  const auto counts = around_a_step({}, {}, 3);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 2U);
  EXPECT_EQ(during(counts, &Counts::kernel_launches), kTokenKernels);
}

// Some NCCL releases report success for ncclAvg on a window but launch an invalid kernel, so gradsync must use ncclSum.
TEST_F(NcclCosts, AMeanAllreduceOnAWindowAvoidsNcclAvg) {
  on_both([&](int rank) {
    const ProcessGroup group = join(rank, kDefaultTimeout, kSize);
    const Machine machine(group.device());
    const Reducer reducer(group, parameters_of({64}));
    const Buffer arena = reducer.arena().as(DType::f32);
    machine.write(arena, Values(64, rank));
    group.allreduce(arena, {.op = ReduceOp::mean}).wait();
    EXPECT_EQ(machine.read(arena), Values(64, 0.5));
  });
}

TEST_F(NcclCosts, AnNcclThatCannotAbortItsSymmetricKernelsGetsNoWindow) {
  const sim::Setting version(sim::nccl_version, 22809);
  const auto counts = around_a_step({});
  EXPECT_EQ(counts.second.windows, sim::counts(0).windows);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 2U);
}

TEST_F(NcclCosts, ARegisteredArenaIsScaledAndSummedAndThenDeregistered) {
  const Counts before = sim::counts(0);
  const auto counts = around_a_step({});
  EXPECT_EQ(counts.second.windows, before.windows + 1);
  EXPECT_EQ(during(counts, &Counts::nccl_calls), 2U + 1);
  EXPECT_EQ(during(counts, &Counts::nccl_averages), 0U);
  EXPECT_EQ(during(counts, &Counts::kernel_launches), 2 + kTokenKernels);
  EXPECT_EQ(sim::counts(0).windows, before.windows);
  EXPECT_EQ(sim::counts(0).live_allocations, before.live_allocations);
}

TEST_F(NcclCosts, PackingIsOneKernelEachWayWhoseTableIsUploadedOnce) {
  const Counts before = sim::counts(0);
  for (const ReducerOptions& options : {ReducerOptions{.storage = Storage::staged},
                                        {.storage = Storage::staged, .wire_dtype = DType::bf16},
                                        {.storage = Storage::staged, .sharded = true, .wire_dtype = DType::f16}}) {
    const auto counts = around_a_step(options);
    EXPECT_EQ(during(counts, &Counts::nccl_calls), 2U + 1);
    EXPECT_EQ(during(counts, &Counts::kernel_launches), 4 + kTokenKernels);
    EXPECT_EQ(during(counts, &Counts::copies), 0U);
    EXPECT_EQ(during(counts, &Counts::allocations), 0U);
  }
  EXPECT_EQ(sim::counts(0).live_allocations, before.live_allocations);
}

TEST_F(NcclCosts, ManySmallRangesArePackedIntoOneCall) {
  EXPECT_EQ(during(around_a_step({.storage = Storage::inplace}), &Counts::nccl_calls), 2U + 1);
}

TEST_F(NcclCosts, CtaAndBlockLimitsReachNcclAndTheKernels) {
  EXPECT_EQ(during(around_a_step({.storage = Storage::staged}), &Counts::wide_launches), 4U + 1);
  const Counts before = sim::counts(0);
  const auto counts = around_a_step({.storage = Storage::staged},
                                    {.min_ctas = 2, .max_ctas = 5, .max_kernel_blocks = sim::kNarrowGrid});
  EXPECT_EQ(during(counts, &Counts::wide_launches), 0U);
  EXPECT_EQ(counts.second.ctas_allowed - before.ctas_allowed, 5U);
  EXPECT_EQ(during(around_a_step({}, {.min_ctas = 2}), &Counts::nccl_launches), 2U + 1);
  EXPECT_TRUE(throws<UsageError>(
      [] { make_nccl_group(memory_store(), 0, 1, {.device = 0, .min_ctas = 9, .max_ctas = 3}); }, {"min_ctas"}));
}

TEST_F(NcclCosts, OnlyALaunchThatMayConnectRunsOnAnotherThread) {
  for (const bool blocking_launches : {false, true}) {
    const Store store = memory_store();
    on_both([&](int rank) {
      const ProcessGroup group = make_nccl_group(
          store, rank, kSize, {.device = rank, .blocking_launches = blocking_launches, .compare_collectives = false});
      Machine machine(group.device());
      const Buffer data = machine.buffer({1});
      const std::uint64_t before = sim::counts(rank).nccl_launches_off_thread;
      for (int i = 0; i < 3; ++i) group.broadcast(data, 0).synchronize();
      EXPECT_EQ(sim::counts(rank).nccl_launches_off_thread - before, blocking_launches ? 0U : 1U);
    });
  }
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
    EXPECT_EQ(sim::counts(rank).nccl_calls - before, 3U) << "the others are the comparison and the token";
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
                            },
                            nullptr};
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
