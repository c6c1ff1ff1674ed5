// Tests the rendezvous, faults inside NCCL and shutdown on the simulated device. The ranks are threads.
#include <nccl.h>

#include <filesystem>
#include <latch>
#include <thread>

#include <gradsync/nccl.hpp>
#include <gradsync/reducer.hpp>

#include "comm/device/cuda/runtime.hpp"
#include "tests/comm/nccl/nccl_fixture.hpp"
#include "tests/support/machine.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;
using sim::Fault;

void expect_working(const ProcessGroup& group) {
  Machine machine(group.device());
  const Buffer data = machine.buffer({group.rank() + 1.0});
  group.allreduce(data).wait();
  EXPECT_TRUE(same(machine.read(data), {6}));
}

/// Runs `body(group, machine)` on two ranks whose group is made from the application's own NCCL communicator. Such a
/// group has no side channel.
template <class Body>
void on_two_borrowed(Body body) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  const auto run_rank = [&](int rank) {
    cudaSetDevice(rank);
    ncclComm_t own = nullptr;
    ASSERT_EQ(ncclCommInitRankConfig(&own, 2, id, rank, nullptr), ncclSuccess);
    {
      Machine machine(Device::cuda(rank));  // NOLINT(misc-const-correctness): `body` changes it
      body(make_nccl_group_from(own, {.device = rank, .timeout = 3s}), machine);
    }
    EXPECT_EQ(ncclCommDestroy(own), ncclSuccess);
  };
  on_each_rank(run_rank, 2);
}

/// Runs `body(group, machine)` on two ranks whose side channel never delivers an error report.
template <class Body>
void on_two_without_error_reports(Body body) {
  const Store store = memory_store();
  const auto get_without_reports = [store](const std::string& key) {
    return key.ends_with("-news") ? std::nullopt : store.get(key);
  };
  const auto run_rank = [&](int rank) {
    Machine machine(Device::cuda(rank));  // NOLINT(misc-const-correctness): `body` changes it
    body(make_nccl_group({store.set, get_without_reports}, rank, 2, {.device = rank, .timeout = 20s}), machine);
  };
  on_each_rank(run_rank, 2);
}

class Nccl : public NcclFixture {
 protected:
  void TearDown() override {
    for (int device = 0; device < kRanks; ++device) EXPECT_EQ(sim::counts(device).live_communicators, 0U);
  }
};

TEST_F(Nccl, WorksWhenTheEnvironmentForcesNonBlockingCalls) {
  const std::uint64_t before = sim::counts(0).in_progress;
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank);
    for (int round = 0; round < 10; ++round) expect_working(group);
    EXPECT_TRUE(group.split(0).has_value());
    const Reducer reducer(group, {{"w", {4}}});
  });
  unsetenv("NCCL_COMM_BLOCKING");
  EXPECT_GT(sim::counts(0).in_progress, before);
}

TEST_F(Nccl, WorksOnTheOldestReleaseAndRejectsAnOlderOne) {
  const sim::Setting oldest(sim::nccl_version, 21801);
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank);
    const Reducer reducer(group, {{"w", {4}}});
    expect_working(group);
  });
  const sim::Setting older(sim::nccl_version, 21701);
  EXPECT_TRUE(throws<UsageError>([&] { return join(0); }, {"2.18.1 or later", "2.17.1"}));
}

TEST_F(Nccl, TwoRanksOnOneGpuGetNcclsOwnExplanation) {
  const sim::Setting strict(sim::reject_shared_gpus, true);
  const auto start = [&](int rank) {
    EXPECT_TRUE(throws<GroupError>([&] { make_nccl_group(store_, rank, 2, {.device = 0}); }, {"Duplicate GPU"}));
  };
  on_each_rank(start, 2);
}

// Every rank has the same gradient, so the mean must equal that gradient.
TEST_F(Nccl, TheMeanOfF16IsFiniteAndKeepsItsSmallValuesOnTenRanks) {
  constexpr int kMany = 10;
  Values values;
  for (int i = 0; i < 64; ++i) values.insert(values.end(), {65504.0 - (32 * i), (i + 1) * 0x1p-24});
  const auto average = [&](int rank) {
    const ProcessGroup group = join(rank, 60s, kMany);
    Machine machine(group.device());
    Reducer reducer(group, {{"w", {std::ssize(values)}, DType::f16}});
    const Buffer gradient{reducer.gradient(0).data, values.size(), DType::f16, group.device()};
    machine.write(gradient, values);
    reducer.begin();
    reducer.mark_ready(0);
    reducer.finish();
    EXPECT_EQ(machine.read(gradient), values);

    group.allreduce(gradient, {.op = ReduceOp::mean}).wait();
    EXPECT_EQ(machine.read(gradient), values);
    Values blocks;
    for (int block = 0; block < kMany; ++block) blocks.insert(blocks.end(), values.begin(), values.end());
    machine.write(gradient, Values(values.size()));
    group.reduce_scatter(machine.buffer(blocks, DType::f16), gradient, {.op = ReduceOp::mean}).wait();
    EXPECT_EQ(machine.read(gradient), values);
  };
  on_each_rank(average, kMany);
}

TEST_F(Nccl, StartsFromADirectoryThatAnEarlierGroupUsed) {
  const auto folder = std::filesystem::temp_directory_path() / ("gradsync-store-" + std::to_string(getpid()));
  store_ = directory_store(folder / "not made yet");
  for (int straggler = 0; straggler < kRanks; ++straggler) {
    on_each_rank([&](int rank) {
      if (rank == straggler) std::this_thread::sleep_for(30ms);
      expect_working(join(rank));
    });
  }
  std::filesystem::remove_all(folder);
}

TEST_F(Nccl, SplitsFromABorrowedCommunicatorAndLeavesItAlone) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  on_each_rank([&](int rank) {
    cudaSetDevice(rank);
    ncclComm_t own = nullptr;
    ASSERT_EQ(ncclCommInitRankConfig(&own, kRanks, id, rank, nullptr), ncclSuccess);
    EXPECT_TRUE(throws<UsageError>([&] { make_nccl_group_from(own, {.device = 7}); }, {"not 7"}));
    make_nccl_group_from(own, {.device = rank}).abort("this must not reach the parent");
    expect_working(make_nccl_group_from(own, {.device = rank}));
    EXPECT_EQ(ncclCommDestroy(own), ncclSuccess);
  });
}

TEST_F(Nccl, LeavesTheCallersDeviceAsItWas) {
  on_each_rank([&](int rank) {
    cudaSetDevice(7);
    const ProcessGroup group = join(rank);
    group.allreduce(group.allocate(64).as(DType::f32)).wait();
    group.barrier();
    int device = -1;
    cudaGetDevice(&device);
    EXPECT_EQ(device, 7);
  });
}

TEST_F(Nccl, MakesNoContextOnAnotherDevice) {
  const std::uint64_t before = sim::counts(0).selections;
  on_each_rank([&](int rank) {
    const ProcessGroup group = make_nccl_group(store_, rank, kRanks, {.device = rank + 1});
    std::jthread([&] { group.barrier(); }).join();
  });
  EXPECT_EQ(sim::counts(0).selections, before);
}

TEST_F(Nccl, RejectsAPointerThatIsNotOnItsDeclaredDevice) {
  const ProcessGroup group = make_nccl_group(store_, 0, 1, {.device = 0});
  Machine elsewhere(Device::cuda(5));
  float on_host = 0;
  const Gradient foreign{elsewhere.buffer({1}).data, 1, DType::f32, group.device()};
  EXPECT_TRUE(throws<UsageError>([&] { group.allreduce(Buffer{&on_host, 1, DType::f32, group.device()}); },
                                 {"allreduce", "not CUDA's memory"}));
  Reducer reducer(group, {{"w"}}, {.storage = Storage::staged});
  reducer.begin();
  EXPECT_TRUE(throws<UsageError>([&] { reducer.mark_ready(0, {.gradient = foreign}); },
                                 {"mark_ready", "is on device 5", "\"w\""}));
}

TEST_F(Nccl, RejectsAMissingDeviceOrStore) {
  EXPECT_TRUE(throws<UsageError>([&] { make_nccl_group(store_, 0, 1, {}); }, {"set `device`"}));
  EXPECT_TRUE(throws<UsageError>([&] { make_nccl_group(store_, 0, 1, {.device = 99}); }, {"no CUDA device 99"}));
  EXPECT_TRUE(throws<UsageError>([&] { make_nccl_group(store_, 1, 1, {.device = 0}); }, {"no rank 1"}));
  EXPECT_TRUE(throws<UsageError>([&] { make_nccl_group({}, 0, 1, {.device = 0}); }, {"store"}));
  EXPECT_TRUE(throws<UsageError>([&] { return join(0, 0ms); }, {"timeout"}));
}

TEST_F(Nccl, TheRendezvousNamesTheMissingRanks) {
  EXPECT_TRUE(throws<TimeoutError>([&] { return join(0, 100ms); }, {"start-up", "rank 1 and rank 2"}));
  EXPECT_TRUE(throws<TimeoutError>([&] { return join(1, 100ms); }, {"start-up", "rank 0"}));
}

TEST_F(Nccl, AStoreThatThrowsFailsTheRendezvous) {
  store_.set = [](const std::string&, const std::string&) { throw std::runtime_error("the server is gone"); };
  EXPECT_TRUE(throws<GroupError>([&] { return join(1); }, {"the server is gone"}));
}

TEST_F(Nccl, RankZeroTellsTheOthersWhichRankIsMissing) {
  on_each_rank([&](int rank) {
    if (rank == 2) return;
    EXPECT_TRUE(blames<TimeoutError>({2}, [&] { return join(rank, 300ms); }, {"start-up", "rank 2"}));
  });
}

TEST_F(Nccl, ATimeoutNamesTheRankWhoseDeviceIsBehind) {
  std::latch all_failed(kRanks);
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank, 1s);
    Machine machine(group.device());
    const Buffer data = machine.buffer({1, 2, 3});
    const Gate gate(rank == 1 ? current_stream(group.device()) : machine.new_stream());
    EXPECT_TRUE(blames<TimeoutError>({1}, [&] { group.allreduce(data).synchronize(); }, {"rank 1 has issued it, but"}));
    all_failed.arrive_and_wait();
  });
}

TEST_F(Nccl, MismatchedCollectivesThatHangAreNamedEvenWithoutTheComparison) {
  on_each_rank([&](int rank) {
    const ProcessGroup group =
        make_nccl_group(store_, rank, kRanks, {.device = rank, .timeout = 2s, .compare_collectives = false});
    Machine machine(group.device());
    const Buffer data = machine.buffer(Values(30));
    const auto issue = [&] { (rank == 2 ? group.broadcast(data, 0) : group.allreduce(data)).synchronize(); };
    EXPECT_TRUE(blames({2}, issue, {"rank 2 issued broadcast of 30 f32"}));
  });
}

// NCCL's symmetric kernels apply a rank's own offset to every rank's window, so different offsets would corrupt data.
TEST_F(Nccl, ACollectiveOnAWindowMustUseTheSamePartOfItOnAllRanks) {
  for (const bool outside : {false, true}) {
    store_ = memory_store();
    on_each_rank([&](int rank) {
      const ProcessGroup group = join(rank);
      Machine machine(group.device());
      const Reducer reducer(group, {{"w", {64}}});
      const Buffer arena = reducer.arena().as(DType::f32);
      machine.write(arena, Values(64, rank));
      group.allgather(part(arena, static_cast<std::size_t>(rank), 1), part(arena, 0, kRanks)).wait();
      EXPECT_EQ(machine.read(part(arena, 0, kRanks)), (Values{0, 1, 2}));
      group.reduce(part(arena, 2, 1), 0).wait();
      EXPECT_EQ(machine.read(part(arena, 2, 1)), Values{rank == 0 ? 6.0 : 2.0});
      const Buffer mismatched = outside ? machine.buffer(Values(8)) : part(arena, 8, 8);
      EXPECT_TRUE(blames({2}, [&] { group.allreduce(rank == 2 ? mismatched : part(arena, 0, 8)).synchronize(); },
                         {"at byte 0 of a Reducer's arena"}));
    });
  }
}

TEST_F(Nccl, MismatchedCollectivesAreNamedWithoutASideChannel) {
  on_two_borrowed([](const ProcessGroup& group, Machine& machine) {
    const Buffer data = machine.buffer({1});
    const bool sums = group.rank() == 0;
    const auto issue = [&] { group.allreduce(data, {.op = sums ? ReduceOp::sum : ReduceOp::max}).synchronize(); };
    EXPECT_TRUE(blames({0, 1}, issue, {"different operations", sums ? "allreduce (sum)" : "allreduce (max)"}));
  });
}

// Rank 0's aborted kernels leave stale data behind, which lets the straggler's kernels finish. No error report reaches
// the straggler, so it must detect the stale data itself.
TEST_F(Nccl, AnAbortedPeersDataIsNeverAResult) {
  for (const auto& [message, borrowed] : {std::pair{false, false}, {false, true}, {true, false}, {true, true}}) {
    std::latch aborted(1);
    const auto run_rank = [&, message = message](const ProcessGroup& group, Machine& machine) {
      // The message is larger than the simulator's ring buffer, so that a send has to wait for its receiver.
      const Buffer data = machine.buffer(Values(message ? 200'000 : 4, 1));
      const bool first = group.rank() == 0;
      const auto issue = [&] {
        if (!message) return group.allreduce(data);
        return first ? group.send(data, 1) : group.recv(data, 0);
      };
      for (int round = 0; round < 3; ++round) issue().synchronize();
      group.barrier();
      if (!first) aborted.wait();
      const Work work = issue();
      if (first) {
        work.wait();
        group.abort("out of luck");
        machine.wait(current_stream(group.device()));
        aborted.count_down();
      }
      EXPECT_TRUE(throws<GroupError>([&] { work.synchronize(); }));
    };
    borrowed ? on_two_borrowed(run_rank) : on_two_without_error_reports(run_rank);
  }
}

TEST_F(Nccl, AStoreThatBreaksLaterDoesNotFailTheGroup) {
  const auto broken = std::make_shared<std::atomic<bool>>(false);
  store_.get = [broken, get = store_.get](const std::string& key) {
    return *broken ? throw std::runtime_error("gone") : get(key);
  };
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank);
    *broken = true;
    std::this_thread::sleep_for(150ms);
    expect_working(group);
  });
}

TEST_F(Nccl, HealthyOperationsWriteNothingToTheStore) {
  const auto writes = std::make_shared<std::atomic<int>>(0);
  store_.set = [writes, set = store_.set](const std::string& key, const std::string& value) {
    ++*writes, set(key, value);
  };
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank);
    const int at_start = *writes;
    for (int round = 0; round < 20; ++round) expect_working(group);
    std::this_thread::sleep_for(100ms);
    EXPECT_EQ(*writes, at_start);
    // A rank writes to the store when it leaves the group, so none may leave until all have checked the count.
    group.barrier();
  });
}

class NcclFault : public Nccl, public testing::WithParamInterface<Fault> {};

TEST_P(NcclFault, InTheRendezvousFailsAllRanks) {
  sim::inject(1, GetParam());
  on_each_rank([&](int rank) { EXPECT_TRUE(throws<GroupError>([&] { return join(rank, 500ms); })); });
}

TEST_P(NcclFault, InAnOperationFailsAllRanksAndFreesTheirStreams) {
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank, 1s);
    Machine machine(group.device());
    const Buffer data = machine.buffer({1, 2, 3});
    if (rank == 1) sim::inject(rank, GetParam());
    EXPECT_TRUE(throws<GroupError>([&] {
      const Work work = group.allreduce(data);
      work.wait();
      machine.wait(current_stream(group.device()));
      work.synchronize();
    }));
  });
}

TEST_P(NcclFault, AtShutdownEndsInTime) {
  on_each_rank([&](int rank) {
    const ProcessGroup group = join(rank, 1s);
    expect_working(group);
    if (rank == 1) sim::inject(rank, GetParam());
  });
}

constexpr std::array kFaultNames{"rejection", "async_error", "silence"};
INSTANTIATE_TEST_SUITE_P(, NcclFault, testing::Values(Fault::rejection, Fault::async_error, Fault::silence),
                         [](const auto& fault) { return kFaultNames.at(fault.index); });

}  // namespace
}  // namespace gradsync::test
