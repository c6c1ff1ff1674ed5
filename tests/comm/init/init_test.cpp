// Tests `init` without MPI, with ranks that are threads: how it fails, and what its side channel costs.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <latch>
#include <thread>

#include <gradsync/init.hpp>

#include "comm/bootstrap/tcp/event_loop.hpp"
#include "tests/support/throws.hpp"
#include "tests/support/variables.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

class Init : public testing::Test {
 protected:
  static void on_threads(int count, const std::function<void(int)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(static_cast<std::size_t>(count));
    for (int rank = 0; rank < count; ++rank) threads.emplace_back(body, rank);
  }

  static ProcessGroup join(int rank, int size, std::chrono::milliseconds timeout = 60s, Store store = {}) {
    return init({.timeout = timeout,
                 .diagnostics = {.log_level = LogLevel::off},
                 .rank = rank,
                 .size = size,
                 .store = std::move(store)});
  }

  static float sum_of_ranks(const ProcessGroup& group) {
    auto value = static_cast<float>(group.rank());
    group.allreduce(Buffer{&value, 1}).wait();
    return value;
  }

  /// No other program uses this address, so a port that is free on it stays free.
  static std::string own_address() { return "127.71." + std::to_string(getpid() % 256) + ".1"; }
  static std::string meeting_at(int port) {
    return "MASTER_ADDR=" + own_address() + " MASTER_PORT=" + std::to_string(port);
  }
  static int free_port() { return StoreServer({.host = own_address()}).port(); }

  static std::ptrdiff_t entries_in(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }
};

TEST_F(Init, AloneItOpensNothing) {
  const auto descriptors = entries_in("/proc/self/fd");
  const ProcessGroup group = init();
  EXPECT_EQ(group.size(), 1);
  EXPECT_EQ(group.split(0).value_or(group).size(), 1);
  EXPECT_EQ(entries_in("/proc/self/fd"), descriptors);
}

TEST_F(Init, UcxLeavesSignalsMemoryCallsAndTheEnvironmentAlone) {
  if (GRADSYNC_MPI_IS_MPICH != 0) GTEST_SKIP() << "MPICH may have loaded UCX itself";
  // Under nohup it is ignored.
  std::ignore = std::signal(SIGHUP, SIG_DFL);
  const Store store = memory_store();
  on_threads(2, [&](int rank) { EXPECT_EQ(sum_of_ranks(join(rank, 2, 60s, store)), 1); });
  for (const int number : {SIGHUP, SIGILL}) EXPECT_EQ(std::signal(number, SIG_DFL), SIG_DFL);
  EXPECT_EQ(std::getenv("UCX_DEBUG_SIGNO"), nullptr);
  constexpr std::size_t kBytes = 1 << 16;
  auto* pages = static_cast<char*>(mmap(nullptr, 2 * kBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  EXPECT_EQ(mremap(pages, kBytes, kBytes, MREMAP_MAYMOVE | MREMAP_FIXED, pages + kBytes), pages + kBytes);
  munmap(pages + kBytes, kBytes);
}

TEST_F(Init, RankZeroServesTheStoreForOneGroupAfterAnother) {
  const Variables variables(meeting_at(free_port()));
  on_threads(3, [](int rank) {
    if (rank == 0) std::this_thread::sleep_for(50ms);
    const ProcessGroup first = join(rank, 3);
    EXPECT_EQ(sum_of_ranks(join(rank, 3)), 3);
    EXPECT_EQ(sum_of_ranks(first), 3);
  });
}

TEST_F(Init, AMissingRankIsNamedAndARetryWorks) {
  const Variables variables(meeting_at(free_port()));
  EXPECT_TRUE(blames<TimeoutError>({0}, [] { join(1, 3, 100ms); }, {"nothing listens there"}));
  on_threads(2, [](int rank) { EXPECT_TRUE(blames<TimeoutError>({2}, [&] { join(rank, 3, rank == 0 ? 3s : 60s); })); });
  on_threads(3, [](int rank) { EXPECT_EQ(sum_of_ranks(join(rank, 3)), 3); });
}

TEST_F(Init, ASecondJobOnThePortIsToldSo) {
  const StoreServer first_job({.host = own_address(), .size = 2, .token = "first"});
  const Variables variables(meeting_at(first_job.port()));
  EXPECT_TRUE(throws<GroupError>([] { join(0, 2); }, {"in use by another job", "MASTER_PORT"}));
  EXPECT_TRUE(throws<GroupError>([] { join(1, 2, 1s); }, {"another job is using that port"}));
}

TEST_F(Init, ARankThatMeetsThePreviousProgramsStoreWaitsForTheNext) {
  std::optional<StoreServer> previous(StoreServerOptions{.host = own_address(), .size = 2, .token = "token"});
  const Variables variables(meeting_at(previous->port()) + " GRADSYNC_TOKEN=token");
  on_threads(2, [&](int rank) {
    if (rank == 0) {
      std::this_thread::sleep_for(200ms);
      previous.reset();
    }
    EXPECT_EQ(sum_of_ranks(join(rank, 2)), 1);
  });
}

TEST_F(Init, ARankThatMeetsThePreviousLaunchersStoreWaitsForTheNext) {
  StoreServerOptions options{.host = own_address(), .size = 2, .token = "token"};
  std::optional<StoreServer> launcher(options);
  options.port = launcher->port();
  const Variables variables(fmt::format("GRADSYNC_STORE=tcp://{}:{} GRADSYNC_TOKEN=token", options.host, options.port));
  on_threads(2, [&](int rank) {
    if (rank == 0) {
      std::this_thread::sleep_for(200ms);
      launcher.emplace(options);
    }
    EXPECT_EQ(sum_of_ranks(join(rank, 2)), 1);
  });
}

TEST_F(Init, ARankWhoseLauncherDiesDoesNotWaitForItsTimeout) {
  StoreServerOptions options{.host = own_address(), .size = 2, .token = "token"};
  std::optional<StoreServer> launcher(options);
  const std::string store = fmt::format("tcp://{}:{}", options.host, launcher->port());
  const Variables variables(fmt::format("GRADSYNC_STORE={} GRADSYNC_TOKEN=token", store));
  const std::jthread death([&] {
    std::this_thread::sleep_for(2s);
    launcher.reset();
  });
  EXPECT_TRUE(throws<GroupError>([] { join(1, 2, 60s); }, {"rank 1 lost the launcher's store"}));
}

TEST_F(Init, ARankWithoutTheTokenIsKeptOutWhateverTheStore) {
  const auto folder = std::filesystem::temp_directory_path() / ("gradsync-token-" + std::to_string(getpid()));
  const Store store = directory_store(folder);
  const pid_t stranger = fork();
  if (stranger == 0) _exit(throws<GroupError>([&] { join(1, 2, 60s, store); }, {"GRADSYNC_TOKEN"}) ? 0 : 1);
  const Variables variables("GRADSYNC_TOKEN=token");
  EXPECT_TRUE(blames<TimeoutError>({1}, [&] { join(0, 2, 3s, store); }));
  int status = 1;
  waitpid(stranger, &status, 0);
  EXPECT_EQ(status, 0);
  std::filesystem::remove_all(folder);
}

// With this many ranks, most of rank 0's children in the tree are not its neighbours.
TEST_F(Init, ARankThatFailsAfterTheRendezvousIsNamedByAll) {
  constexpr int kSize = 20;
  const Store store = memory_store();
  const auto without_addresses = [store](const std::string& key) {
    return key.starts_with("gradsync-text") ? throw std::runtime_error("broken") : store.get(key);
  };
  on_threads(kSize, [&](int rank) {
    const auto start = [&] {
      join(rank, kSize, rank == 0 ? 4s : 60s, rank == 2 ? Store{store.set, without_addresses} : store);
    };
    EXPECT_TRUE(blames({2}, start));
  });
}

TEST_F(Init, AnotherProgramOnThePortIsNotMistakenForTheStore) {
  const detail::tcp::EventLoop silent({own_address(), 0}, {}, {});
  const Variables variables(meeting_at(silent.port()));
  EXPECT_TRUE(throws<TimeoutError>([] { join(1, 2, 300ms); }, {"another program is listening"}));
}

TEST_F(Init, RanksThatDisagreeOnTheWorldSizeAreTold) {
  const Store store = memory_store();
  on_threads(2, [&](int rank) {
    EXPECT_TRUE(throws<GroupError>([&] { join(rank, 2 + rank, rank == 0 ? 3s : 60s, store); },
                                   {rank == 0 ? "rank 1" : "world size is 2 on rank 0, but 3"}));
  });
}

TEST_F(Init, IdleSplitsCostNoThreadAndNoDescriptor) {
  const Store store = memory_store();
  on_threads(2, [&](int rank) {
    const ProcessGroup group = join(rank, 2, 60s, store);
    std::vector<std::optional<ProcessGroup>> parts{group.split(0)};
    group.barrier();
    const auto threads = entries_in("/proc/self/task");
    const auto descriptors = entries_in("/proc/self/fd");
    for (int i = 0; i < 40; ++i) parts.push_back(group.split(0));
    group.barrier();
    EXPECT_LE(entries_in("/proc/self/task"), threads);
    EXPECT_LE(entries_in("/proc/self/fd"), descriptors + 1);
    group.barrier();
  });
}

// Rank 1 has children in the tree, and its forked child would keep its connections open if it had inherited them.
TEST_F(Init, ADeadRankIsNamedLongBeforeTheTimeoutByRanksThatAreNotItsNeighbours) {
  constexpr int kSize = 20;
  const auto folder = std::filesystem::temp_directory_path() / ("gradsync-init-" + std::to_string(getpid()));
  const Store store = directory_store(folder);
  const pid_t victim = fork();
  if (victim == 0) {
    const ProcessGroup group = join(1, kSize, 1h, store);
    group.barrier();
    while (!store.get("all passed")) usleep(10'000);
    if (fork() != 0) _exit(0);
    while (std::filesystem::exists(folder)) usleep(10'000);
    _exit(0);
  }
  std::latch all_passed(kSize - 1);
  on_threads(kSize, [&](int rank) {
    if (rank == 1) return;
    const ProcessGroup group = join(rank, kSize, 1h, store);
    group.barrier();
    all_passed.arrive_and_wait();
    if (rank == 0) store.set("all passed", "");
    EXPECT_TRUE(blames({1}, [&] { group.barrier(); }, {"rank 1 ended without leaving"}));
  });
  waitpid(victim, nullptr, 0);
  std::filesystem::remove_all(folder);
}

TEST_F(Init, AnInquiryHearsARankThatIsNoChildOfTheAsker) {
  constexpr int kSize = 20;
  const Store store = memory_store();
  std::latch all_failed(kSize);
  on_threads(kSize, [&](int rank) {
    const ProcessGroup group = join(rank, kSize, 60s, store);
    group.barrier();
    float value = 0;
    const auto call = [&] { rank == 19 ? group.allreduce(Buffer{&value, 1}).wait() : group.barrier(); };
    EXPECT_TRUE(blames({19}, call, {"rank 19 issued"}));
    all_failed.arrive_and_wait();
  });
}

}  // namespace
}  // namespace gradsync::test
