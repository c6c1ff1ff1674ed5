// Checks a step's allocations, synchronisations and kernel launches, which only the simulated device can count.
#include "tests/sim/sim.hpp"
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class QuietDevice : public OnEveryRank {
 protected:
  static sim::Counts counts() { return sim::counts(group().device().index()); }
};

TEST_P(QuietDevice, StepsNeitherAllocateNorSynchronise) {
  for (const Storage storage : kStorages) {
    for (const bool deterministic : {false, true}) {
      const sim::Counts at_first = counts();
      Backward backward(group(), machine(), parameters_of({3000, 5, 700}),
                        {.storage = storage,
                         .find_unused_parameters = true,
                         .deterministic = deterministic,
                         .first_bucket_bytes = 1});
      const sim::Counts constructed = counts();
      for (int step = 0; step < 6; ++step) EXPECT_TRUE(backward.holds(backward.pass(step), 0, step));
      group().barrier();
      EXPECT_EQ(counts().allocations, constructed.allocations);
      EXPECT_EQ(counts().synchronisations, at_first.synchronisations);
    }
  }
}

TEST_P(QuietDevice, AStagedBucketTakesOneLaunchEachWay) {
  Backward backward(group(), machine(), parameters_of(std::vector<std::int64_t>(300, 7)), {.storage = Storage::staged});
  backward.pass(1);
  const sim::Counts before = counts();
  EXPECT_TRUE(backward.holds(backward.pass(2), 299, 2));
  // On NCCL, three more kernels compute and check the token.
  EXPECT_LE(counts().kernel_launches - before.kernel_launches, size_ == 1 ? 0U : 2U + (GetParam().nccl ? 3 : 0));
}

TEST_P(QuietDevice, TheUsedMapIsAllocatedOnlyIfAskedFor) {
  const auto allocations = [&](bool find_unused_parameters) {
    const sim::Counts before = counts();
    const Reducer reducer(group(), parameters_of({4}), {.find_unused_parameters = find_unused_parameters});
    return counts().allocations - before.allocations;
  };
  const std::uint64_t without = allocations(false);
  const std::uint64_t with = allocations(true);
  // On MPI the map of used parameters is in ordinary host memory, which the simulator does not count.
  EXPECT_EQ(with > without, GetParam().nccl && size_ > 1);
}

// Across hosts, NCCL blocks a launch on a window until all ranks arrive, and ignores an abort meanwhile.
TEST_P(QuietDevice, TheArenaIsAWindowOnlyWithinOneHost) {
  if (size_ == 1 || !GetParam().nccl) GTEST_SKIP() << "needs another rank, and NCCL";
  const auto windows = [](const ProcessGroup& own) {
    const std::uint64_t before = counts().windows;
    const Reducer reducer(own, parameters_of({4}));
    return counts().windows - before;
  };
  EXPECT_EQ(windows(group()), 1U);
  setenv("NCCL_HOSTID", std::to_string(rank_ % 2).c_str(), 1);
  EXPECT_EQ(windows(new_group()), 0U);
  unsetenv("NCCL_HOSTID");
}

GRADSYNC_RUN_ON(QuietDevice, device_setups());

}  // namespace
}  // namespace gradsync::test
