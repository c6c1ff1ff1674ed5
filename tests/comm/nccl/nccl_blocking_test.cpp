// Tests the ways in which NCCL and CUDA can block the host. In each case the blocked rank must still get its error.
#include <nccl.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <latch>
#include <thread>

#include "tests/comm/nccl/nccl_fixture.hpp"
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

class NcclBlocking : public NcclFixture {
 protected:
  /// Every rank calls `prepare`. All but the last then call `use`, which must time out and blame the last rank.
  template <class Prepare, class Use>
  void with_a_straggler(Prepare prepare, Use use, const NcclOptions& options = {}) {
    const Store store = memory_store();
    std::latch all_failed(kRanks);
    on_each_rank([&](int rank) {
      NcclOptions own = options;
      own.device = rank;
      own.timeout = 1s;
      const ProcessGroup group = make_nccl_group(store, rank, kRanks, own);
      Machine machine(group.device());  // NOLINT(misc-const-correctness): `prepare` changes it
      auto prepared = prepare(group, machine);
      if (rank != kRanks - 1) {
        EXPECT_TRUE(blames<TimeoutError>({kRanks - 1}, [&] { use(group, prepared); }));
      }
      all_failed.arrive_and_wait();
    });
  }

  static Buffer connected_buffer(const ProcessGroup& group, Machine& machine) {
    const Buffer data = machine.buffer({1, 2, 3});
    group.allreduce(data).synchronize();
    return data;
  }
};

std::ptrdiff_t threads_inside_nccl() {
  return std::ranges::count_if(std::filesystem::directory_iterator("/proc/self/task"), [](const auto& task) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    return name == "gradsync-nccl";
  });
}

TEST_F(NcclBlocking, AFullLaunchQueueDoesNotPreventTheTimeout) {
  // A queue of 1024 has room for all the launches that gradsync keeps in flight. The two smaller queues fill up, each
  // in a different CUDA call.
  for (const int depth : {1024, 40, 43}) {
    const sim::Setting queue(sim::launch_queue_depth, depth);
    with_a_straggler(connected_buffer, [](const ProcessGroup& group, const Buffer& data) {
      for (int i = 0; i < 2000; ++i) group.allreduce(data).wait();
    });
  }
}

// NCCL 2.21 cannot be aborted while a launch is blocked inside it, so CUDA's launch queue must never fill.
TEST_F(NcclBlocking, TheLaunchesInFlightStayWithinCudasQueue) {
  const sim::Setting version(sim::nccl_version, 22105);
  with_a_straggler(connected_buffer, [](const ProcessGroup& group, const Buffer& data) {
    for (int i = 0; i < 2000; ++i) group.allreduce(data);
  });
}

TEST_F(NcclBlocking, ALaunchThatMustConnectToAStragglerTimesOut) {
  for (const bool blocking_launches : {false, true}) {
    const std::uint64_t before = sim::counts(0).live_communicators;
    with_a_straggler(connected_buffer, [](const ProcessGroup& group, const Buffer& data) { group.broadcast(data, 0); },
                     {.blocking_launches = blocking_launches});
    EXPECT_EQ(sim::counts(0).live_communicators, before);
  }
}

// NCCL's symmetric kernels do not support f64. On a window, its fallback blocks the launch until all ranks arrive and
// ignores an abort, so f64 gradients must not be registered as a window.
TEST_F(NcclBlocking, AHookWithF64GradientsDoesNotWaitForAStraggler) {
  const auto prepare = [](const ProcessGroup& group, Machine& machine) {
    auto backward = std::make_unique<Backward>(group, machine, std::vector<Parameter>{{"w", {8}, DType::f64}});
    for (int step = 0; step < 2; ++step) backward->pass(1).synchronize();
    return backward;
  };
  const std::uint64_t windows = sim::counts(0).windows;
  with_a_straggler(prepare, [&](const ProcessGroup&, auto& backward) {
    EXPECT_EQ(sim::counts(0).windows, windows);
    backward->pass(1).synchronize();
  });
}

TEST_F(NcclBlocking, TheThreadOfANonBlockingSplitOutlivesItsTimeout) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  const std::ptrdiff_t before = threads_inside_nccl();
  on_each_rank(
      [&](int rank) {
        cudaSetDevice(rank);
        ncclComm_t own = nullptr;
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        ncclResult_t state = ncclCommInitRankConfig(&own, 2, id, rank, &config);
        while (state == ncclInProgress) ncclCommGetAsyncError(own, &state);
        if (rank == 0) {
          EXPECT_TRUE(throws<TimeoutError>([&] { make_nccl_group_from(own, {.device = 0, .timeout = 200ms}); }));
          // After this sleep, the thread is certain to have stopped polling NCCL.
          std::this_thread::sleep_for(300ms);
          EXPECT_EQ(threads_inside_nccl(), before + 1);
        }
        ncclCommAbort(own);
      },
      2);
}

}  // namespace
}  // namespace gradsync::test
