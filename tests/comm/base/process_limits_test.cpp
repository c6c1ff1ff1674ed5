// Tests what the library does in a process that has run out of threads or file descriptors.
#include <fcntl.h>
#include <sys/resource.h>

#include <barrier>
#include <filesystem>

#include "tests/comm/nccl/nccl_fixture.hpp"
#include "tests/support/backward.hpp"
#include "tests/support/scarcity.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

class ProcessLimits : public NcclFixture {};

TEST_F(ProcessLimits, WithoutThreadsAGroupStillReleasesEverything) {
  Machine machine(Device::cuda(0));
  const sim::Counts before = sim::counts(0);
  std::optional<Backward> backward(std::in_place, join(0, 20s, 1), machine, parameters_of({100}));
  backward->pass(1).synchronize();
  const NoMoreThreads limit;
  backward.reset();
  EXPECT_EQ(sim::counts(0).live_communicators, before.live_communicators);
  EXPECT_EQ(sim::counts(0).live_allocations, before.live_allocations);
}

TEST_F(ProcessLimits, WithoutThreadsALostPeerIsStillAnErrorThatFreesTheStream) {
  std::optional<NoMoreThreads> limit;
  std::barrier both(2);
  const auto run_rank = [&](int rank) {
    Machine machine(Device::cuda(rank));
    Backward backward(join(rank, 1s, 2), machine, parameters_of({100}));
    for (int step = 0; step < 2; ++step) backward.pass(1).synchronize();
    both.arrive_and_wait();
    if (rank == 0) {
      limit.emplace();
      EXPECT_TRUE(blames<TimeoutError>({1}, [&] { backward.pass(1).synchronize(); }));
      machine.wait(current_stream(Device::cuda(rank)));
      limit.reset();
    }
    both.arrive_and_wait();
  };
  on_each_rank(run_rank, 2);
}

TEST_F(ProcessLimits, WithoutThreadsTheRendezvousFails) {
  const NoMoreThreads limit;
  EXPECT_TRUE(throws<GroupError>([&] { return join(0, 1s); }));
}

TEST_F(ProcessLimits, WithoutDescriptorsADirectoryStoreStillWorks) {
  const auto folder = std::filesystem::temp_directory_path() / ("gradsync-descriptors-" + std::to_string(getpid()));
  const Store store = directory_store(folder);
  store.set("key", "old");
  ASSERT_EQ(store.get("key"), "old");

  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit few{256, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &few);
  std::vector<int> taken;
  for (int descriptor = 0; (descriptor = open("/dev/null", O_RDONLY)) >= 0;) taken.push_back(descriptor);
  store.set("key", "new");
  const auto value = store.get("key");
  const auto none = store.get("other");
  for (const int descriptor : taken) close(descriptor);
  setrlimit(RLIMIT_NOFILE, &usual);

  EXPECT_EQ(value, "new");
  EXPECT_EQ(none, std::nullopt);
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace gradsync::test
