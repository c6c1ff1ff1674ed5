// Tests which ranks an error names when the store is slow or broken, or when ranks arrive late at the rendezvous or
// leave it. The ranks are threads.
#include <algorithm>
#include <latch>
#include <thread>

#include "tests/comm/nccl/nccl_fixture.hpp"
#include "tests/support/machine.hpp"
#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

class Blame : public NcclFixture {
 protected:
  static constexpr int kSize = 4;

  /// Starts a group, and from then on runs `store_fault(rank)` before each call that a rank makes to the store. All
  /// ranks but the `absent` ones enter a barrier, and must get an error that blames `culprits`.
  void expect_blame(const std::function<void(int)>& store_fault, const std::vector<int>& absent,
                    const std::vector<int>& culprits, std::initializer_list<std::string_view> words = {}) const {
    std::latch all_started(kSize);
    std::latch all_failed(kSize);
    const auto faults_enabled = std::make_shared<std::atomic<bool>>(false);
    const auto run_rank = [&](int rank) {
      const auto before_call = [=] {
        if (*faults_enabled) store_fault(rank);
      };
      const Store own{[=, set = store_.set](const auto& key, const auto& value) { before_call(), set(key, value); },
                      [=, get = store_.get](const auto& key) { return before_call(), get(key); }};
      const ProcessGroup group = make_nccl_group(
          own, rank, kSize, {.device = rank, .timeout = 2s, .diagnostics = {.log_level = LogLevel::off}});
      group.barrier();
      all_started.arrive_and_wait();
      *faults_enabled = true;
      if (std::ranges::count(absent, rank) == 0) {
        const auto wait = [&] { group.barrier(); };
        // A rank that cannot reach the store cannot find out who is at fault.
        EXPECT_TRUE(is_cut_off(store_fault, rank) ? blames({}, wait, {"not known"}) : blames(culprits, wait, words));
      }
      all_failed.arrive_and_wait();
    };
    on_each_rank(run_rank, kSize);
  }

  static void cut_off() { throw std::runtime_error("the store cannot be reached"); }

  static bool is_cut_off(const std::function<void(int)>& store_fault, int rank) {
    return throws<std::runtime_error>([&] { store_fault(rank); });
  }
};

// Ranks 2 and 3 are due to query the other ranks at the same time, so each overwrites the other's query in the store.
TEST_F(Blame, TwoRanksThatAskAtOnceDoNotBlameEachOther) {
  const auto store_fault = [](int rank) {
    rank < 2 ? cut_off() : std::this_thread::sleep_for(rank == 3 ? 40ms : 25ms);
  };
  expect_blame(store_fault, {0, 1}, {0, 1}, {"gave no answer"});
}

TEST_F(Blame, ASlowStoreMakesNoHealthyRankLookSilent) {
  expect_blame([](int rank) { rank == 3 ? cut_off() : std::this_thread::sleep_for(100ms); }, {3}, {3});
}

TEST_F(Blame, ARankWithoutItsStoreIsNotBlamedForAStraggler) {
  expect_blame([](int rank) { rank == 0 ? cut_off() : void(); }, {2}, {}, {"rank 2 has not issued it", "not known"});
}

TEST_F(Blame, AStragglerReceivesAnotherRanksRendezvousError) {
  sim::inject(1, sim::Fault::rejection);
  on_each_rank([&](int rank) {
    if (rank == 2) std::this_thread::sleep_for(500ms);
    EXPECT_TRUE(blames({1}, [&] { return join(rank, 60s); }, {"rank 1 failed"}));
  });
}

TEST_F(Blame, AStragglerDoesNotBlameTheRanksThatTimedOutOnIt) {
  for (const int straggler : {0, 1}) {
    store_ = memory_store();
    EXPECT_TRUE(blames<TimeoutError>({straggler}, [&] { return join(1 - straggler, 200ms, 2); }));
    EXPECT_TRUE(blames<TimeoutError>({}, [&] { return join(straggler, 200ms, 2); }, {"gave up", "not known"}));
    on_each_rank([&](int rank) { join(rank, 20s, 2).barrier(); }, 2);
  }
}

TEST_F(Blame, ARankThatDiesInTheRendezvousIsNamedByWhicheverRankTimesOutFirst) {
  store_.set("gradsync-hello-2", "0123456789abcdef-");
  const auto run_rank = [&](int rank) {
    EXPECT_TRUE(blames<TimeoutError>({2}, [&] { return join(rank, rank == 0 ? 60s : 2s); }));
  };
  on_each_rank(run_rank, 2);
}

TEST_F(Blame, NoRankIsBlamedForAHungOrSlowStoreInTheRendezvous) {
  store_.set("gradsync-hello-0", std::string(256, 'f'));
  store_.get = [get = store_.get](const std::string& key) { return std::this_thread::sleep_for(100ms), get(key); };
  EXPECT_TRUE(blames<TimeoutError>({}, [&] { return join(1, 300ms); }, {"not known"}));
  store_.get = [](const std::string&) { return std::this_thread::sleep_for(4s), std::optional<std::string>(); };
  EXPECT_TRUE(blames<TimeoutError>({}, [&] { return join(1, 100ms); }, {"has not returned", "not known"}));
}

TEST_F(Blame, ALostRanksTimeoutExtensionDoesNotKeepTheOthersWaiting) {
  const auto lost = std::make_shared<std::atomic<bool>>(false);
  std::latch all_failed(2);
  const auto run_rank = [&](int rank) {
    Store own = store_;
    own.set = [=, set = store_.set](const auto& key, const auto& value) {
      rank == 1 && *lost ? cut_off() : set(key, value);
    };
    const ProcessGroup group =
        make_nccl_group(own, rank, 2, {.device = rank, .timeout = 1s, .diagnostics = {.log_level = LogLevel::off}});
    std::optional<TimeoutExtension> extension;
    if (rank == 0) {
      EXPECT_TRUE(blames<TimeoutError>({1}, [&] { group.barrier(); }));
      EXPECT_TRUE(*lost);
    } else {
      extension.emplace(group, 1h);
      std::this_thread::sleep_for(2s);
      *lost = true;
    }
    all_failed.arrive_and_wait();
  };
  on_each_rank(run_rank, 2);
}

}  // namespace
}  // namespace gradsync::test
