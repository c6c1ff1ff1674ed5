#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include <gradsync/reducer.hpp>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;

class Failures : public OnEveryRank {
 protected:
  /// The last rank calls `mismatched` and the others call `usual`. Every rank must get an error that contains `words`,
  /// at the latest from the barrier that follows.
  template <class Usual, class Odd>
  void expect_mismatch(const ProcessGroup& own, Usual usual, Odd mismatched,
                       std::initializer_list<std::string_view> words) {
    const auto both = [&] { (rank_ == last_ ? mismatched() : usual()).synchronize(), own.barrier(); };
    EXPECT_TRUE(blames(size_ == 2 ? std::vector{0, 1} : std::vector{last_}, both, words));
  }

  void expect_mismatches_named(const std::function<ProcessGroup()>& make) {
    const Buffer data = machine().buffer(Values(100), DType::f16);
    const Buffer other_type{data.data, data.count, DType::bf16, data.device};
    ProcessGroup own = make();
    const auto usual = [&] { return own.allreduce(data); };
    expect_mismatch(own, usual, [&] { return own.allreduce(part(data, 0, 99)); }, {"100 f16", "99 f16"});
    own = make();
    expect_mismatch(own, usual, [&] { return own.allreduce(other_type); }, {"100 f16", "100 bf16"});
    own = make();
    expect_mismatch(own, usual, [&] { return own.broadcast(data, 0); }, {"allreduce (sum)", "broadcast"});
    own = make();
    expect_mismatch(own, usual, [&] { return own.allreduce(data, {.op = ReduceOp::max}); }, {"(sum)", "(max)"});
  }

  const int last_ = size_ - 1;
};

TEST_P(Failures, AnAbortedGroupThrowsTheSameErrorFromEveryCall) {
  const ProcessGroup own = new_group();
  const Buffer data = machine().buffer({1});
  world::barrier();
  own.abort("the first reason");
  own.abort("the second reason");
  EXPECT_TRUE(throws<GroupError>([&] { own.allreduce(data); }, {"aborted", "the first reason"}));
  EXPECT_TRUE(throws<GroupError>([&] { own.barrier(); }, {"the first reason"}));
  EXPECT_TRUE(throws<GroupError>([&] { return own.split(0); }, {"the first reason"}));
  EXPECT_TRUE(throws<GroupError>([&] { return own.allocate(8); }, {"the first reason"}));
}

TEST_P(Failures, ATimeoutNamesTheAbsentRank) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = short_timeout_group();
  const Buffer data = machine().buffer(Values(10, 1));
  if (rank_ != last_) {
    EXPECT_TRUE(blames<TimeoutError>({last_}, [&] { own.allreduce(data).synchronize(); },
                                     {"allreduce timed out", "has not issued it"}));
  }
  world::barrier();
  own.abort("the test is over");
}

TEST_P(Failures, AMessageThatNeverComesNamesItsSender) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = short_timeout_group();
  const Buffer data = machine().buffer(Values(10));
  if (rank_ == 0) {
    EXPECT_TRUE(
        blames<TimeoutError>({1}, [&] { own.recv(data, 1).synchronize(); }, {"recv of 10 f32 elements from rank 1"}));
  }
  world::barrier();
  own.abort("the test is over");
}

TEST_P(Failures, AMessageOfAlltoallvWithTheWrongCountNamesBothEnds) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = new_group();
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  for (int rank = 0; rank < size_; ++rank) {
    inputs.push_back(machine().buffer(Values(rank_ == 0 && rank == 1 ? 0 : 5)));
    outputs.push_back(machine().buffer(Values(5)));
  }
  EXPECT_TRUE(blames({0, 1}, [&] { own.alltoallv(inputs, outputs).synchronize(), own.barrier(); }));
}

TEST_P(Failures, MismatchedRootsOfAScatterAndParametersOfAnAllgatherAreFound) {
  if (size_ != 2 || (GetParam().small_rounds && !GetParam().on_device)) GTEST_SKIP() << "each takes a timeout";
  const std::vector data{machine().buffer(Values(100)), machine().buffer(Values(100))};
  const Buffer output = machine().buffer(Values(100));
  EXPECT_TRUE(throws<GroupError>([&] { short_timeout_group().scatter(data, output, rank_).synchronize(); }));
  Reducer reducer(short_timeout_group(), {{"a", {100}}, {"b", {100}}}, {.sharded = true});
  std::vector<Buffer> one = data;
  one[self_].count = 0;
  EXPECT_TRUE(throws<GroupError>([&] { reducer.allgather_shards(one).synchronize(); }));
}

TEST_P(Failures, SendRecvNamesOnlyThePeerThatIsAbsent) {
  if (size_ != 3) GTEST_SKIP() << "needs 3 ranks";
  const ProcessGroup own = new_group(10min);
  const std::array data{machine().buffer(Values(10)), machine().buffer(Values(10))};
  const auto receive_both = [&] { own.send_recv({}, {{data[0], 1}, {data[1], 2}}).synchronize(); };
  // The first round connects the ranks, because NCCL's first send or recv blocks until the peer makes its call.
  rank_ == 0 ? receive_both() : own.send(data[0], 0).synchronize();
  own.barrier();
  if (rank_ == 0) {
    EXPECT_TRUE(
        blames({2}, receive_both, {"send_recv of 10 f32 from rank 1 and 10 f32 from rank 2", "has left the group"}));
  } else if (rank_ == 1) {
    EXPECT_TRUE(throws<GroupError>([&] { own.send(data[0], 0), own.recv(data[1], 0).synchronize(); }));
  }
}

// The timeout is 10 minutes and ranks are first queried after a third of it, so neither can be what reports the error.
TEST_P(Failures, ARankThatHasLeftIsNamedWithoutATimeout) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const Buffer data = machine().buffer(Values(10, 1));
  for (const bool message : {false, true}) {
    const ProcessGroup own = new_group(10min);
    own.allreduce(data).synchronize();
    // Connect the two ranks now, because NCCL's first send or recv blocks until the peer makes its call.
    if (rank_ == 0 || rank_ == last_) (rank_ == 0 ? own.recv(data, last_) : own.send(data, 0)).synchronize();
    own.barrier();
    if (rank_ == last_ || (message && rank_ != 0)) continue;
    EXPECT_TRUE(blames({last_}, [&] { (message ? own.recv(data, last_) : own.allreduce(data)).synchronize(); },
                       {"has left the group without issuing it"}));
  }
}

TEST_P(Failures, ARankThatWaitsInASplitGroupIsNotBlamedInItsParent) {
  if (size_ != 3) GTEST_SKIP() << "needs 3 ranks";
  const ProcessGroup own = short_timeout_group();
  const std::optional<ProcessGroup> pair = own.split(rank_ == 0 ? 0 : 1);
  if (!pair) FAIL();
  if (rank_ == 0) {
    EXPECT_TRUE(blames<TimeoutError>({2}, [&] { own.barrier(); }));
  } else if (rank_ == 1) {
    // Delay this rank, so that it times out only after rank 0 has queried it.
    std::this_thread::sleep_for(short_timeout() / 2);
    EXPECT_TRUE(throws<GroupError>([&] { pair->barrier(); }));
  }
  world::barrier();
  own.abort("the test is over");
  pair->abort("the test is over");
}

TEST_P(Failures, AnExtensionOnTheSlowRankAloneKeepsAllRanksWaiting) {
  if (size_ != 3) GTEST_SKIP() << "it takes seconds, so it runs at 3 ranks only";
  const ProcessGroup own = short_timeout_group();
  const std::optional<ProcessGroup> same = own.split(0);
  if (!same) FAIL();
  const Buffer data = machine().buffer({1});
  if (rank_ == last_) {
    const TimeoutExtension extension(own, 1h);
    std::this_thread::sleep_for(short_timeout() * 5 / 2);
  }
  same->allreduce(data).wait();
  EXPECT_EQ(machine().read(data), Values{3});
}

TEST_P(Failures, RepeatedTimeoutExtensionsActAsOneLongOne) {
  if (size_ != 2) GTEST_SKIP() << "it takes seconds, so it runs at 2 ranks only";
  const ProcessGroup own = short_timeout_group();
  const auto until = std::chrono::steady_clock::now() + (short_timeout() * 3 / 2);
  while (rank_ == 1 && std::chrono::steady_clock::now() < until) {
    std::ignore = TimeoutExtension(own, 1h);
    std::this_thread::sleep_for(50ms);
  }
  EXPECT_NO_THROW(own.barrier());
}

TEST_P(Failures, ABarrierUsesItsOwnTimeout) {
  if (size_ != 2) GTEST_SKIP() << "it takes seconds, so it runs at 2 ranks only";
  const ProcessGroup own = short_timeout_group();
  EXPECT_TRUE(throws<UsageError>([&] { own.barrier(0s); }, {"positive"}));
  if (rank_ == 1) std::this_thread::sleep_for(short_timeout() * 3 / 2);
  rank_ == 0 ? own.barrier(1h) : own.barrier();
  if (rank_ == 0) {
    EXPECT_TRUE(blames<TimeoutError>({1}, [&] { own.barrier(short_timeout() * 3 / 2); }));
  }
  world::barrier();
  own.abort("the test is over");
}

// The error quotes the reason that the aborting rank gave, which shows that it did not come from a timeout.
TEST_P(Failures, AnErrorReachesAllRanksOfASplitGroupAndNoOthers) {
  const std::optional<ProcessGroup> reversed = group().split(0, -rank_);
  if (!reversed) FAIL();
  world::barrier();
  if (rank_ == last_) reversed->abort("out of luck");
  EXPECT_TRUE(blames({0}, [&] { reversed->barrier(); }, {"rank 0 aborted the group: out of luck"}));
  group().barrier();
}

TEST_P(Failures, AnExceptionThatReleasesTheGroupReachesAllRanks) {
  const auto run = [&] {
    const ProcessGroup own = new_group();
    world::barrier();
    if (rank_ == last_) throw std::bad_alloc();
    own.barrier();
  };
  EXPECT_TRUE(rank_ == last_ ? throws<std::bad_alloc>(run) : blames({last_}, run, {"exception"}));
}

TEST_P(Failures, TheCheckNamesMismatchedCollectivesIfOneRankAsksForIt) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  expect_mismatches_named([&] {
    ProcessGroup own =  // NOLINT(misc-const-correctness): it is returned
        new_group(60s, {.check_operations = rank_ == 0});
    const Buffer data = machine().buffer({1});
    own.allreduce(data).wait();
    EXPECT_TRUE(same(machine().read(data), {static_cast<double>(size_)}));
    world::barrier();
    return own;
  });
}

TEST_P(Failures, MismatchedCollectivesAreNamedByDefault) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  expect_mismatches_named(short_timeout_group);
}

// When the wait first stalls, ranks 0 and 2 disagree and rank 1 has yet to side with either.
TEST_P(Failures, AMismatchIsNotBlamedBeforeALateRankHasBrokenTheTie) {
  if (size_ != 3 || GetParam().nccl) GTEST_SKIP() << "needs 3 ranks, and host memory";
  const Buffer data = machine().buffer(Values(100));
  const ProcessGroup own = new_group(3s);
  own.barrier();
  if (rank_ == 1) std::this_thread::sleep_for(1300ms);
  expect_mismatch(
      own, [&] { return own.allreduce(data); }, [&] { return own.allreduce(part(data, 0, 99)); }, {"99 f32"});
}

TEST_P(Failures, AReduceScatterOfAShorterListFailsOnThatRankToo) {
  if (size_ != 2) GTEST_SKIP() << "needs 2 ranks";
  for (const std::size_t shorter : {0U, 1U}) {
    const ProcessGroup own = short_timeout_group();
    std::vector inputs{machine().buffer(Values(8)), machine().buffer(Values(8), DType::f16)};
    std::vector outputs{machine().buffer(Values(4)), machine().buffer(Values(4), DType::f16)};
    inputs.resize(rank_ == 0 ? shorter : 2);
    outputs.resize(inputs.size());
    EXPECT_TRUE(throws<GroupError>([&] { own.reduce_scatter(inputs, outputs).synchronize(); }, {"reduce_scatter"}));
  }
}

TEST_P(Failures, NcclNamesAMessageOfAnotherTypeOrLength) {
  if (size_ != 2 || !GetParam().nccl) GTEST_SKIP() << "needs 2 ranks, and NCCL";
  for (const Buffer& sent : {machine().buffer(Values(8), DType::i32), machine().buffer(Values(7))}) {
    const ProcessGroup own = new_group();
    const Buffer received = machine().buffer(Values(8));
    const auto both = [&] { (rank_ == 0 ? own.send(sent, 1) : own.recv(received, 0)).synchronize(), own.barrier(); };
    EXPECT_TRUE(blames({0, 1}, both, {"recv of 8 f32", sent.count == 8 ? "sent 8 i32" : "sent 7 f32"}));
  }
}

// A small MPI broadcast completes on its root without waiting for the other ranks.
TEST_P(Failures, MpiNeverPairsAMismatchedBroadcastWithALaterOne) {
  if (size_ != 2 || GetParam().nccl) GTEST_SKIP() << "needs 2 ranks, and MPI";
  const ProcessGroup own = short_timeout_group();
  const Buffer data = machine().buffer({7});
  if (own.always_deterministic()) {
    // Ranks on one host compare their collectives before they move any data.
    EXPECT_TRUE(throws<GroupError>([&] { own.broadcast(data, rank_).synchronize(); }, {"from rank 0", "from rank 1"}));
    return;
  }
  own.broadcast(data, rank_).synchronize();
  machine().write(data, {10.0 + rank_});
  own.broadcast(data, 0).synchronize();
  EXPECT_TRUE(same(machine().read(data), {10}));
  world::barrier();
  own.abort("the test is over");
}

TEST_P(Failures, TheFlightRecordIsWrittenOnFailureAndOnRequest) {
  const auto folder = std::filesystem::temp_directory_path() / ("gradsync-flight-" + std::to_string(getpid()));
  const auto only_file = [&] {
    return nlohmann::json::parse(std::ifstream(std::filesystem::directory_iterator(folder)->path()));
  };
  {
    const ProcessGroup own = new_group(30s, {.flight_record_folder = folder});
    own.broadcast(machine().buffer(Values(7)), 0).synchronize();
    EXPECT_FALSE(std::filesystem::exists(folder));
    EXPECT_TRUE(std::filesystem::exists(own.write_flight_record(folder)));
    EXPECT_TRUE(only_file()["error"].is_null());
    EXPECT_TRUE(throws<FileError>([&] { return own.write_flight_record("/dev/null/x"); }, {"/dev/null/x"}));
    std::filesystem::remove_all(folder);
    world::barrier();
    if (rank_ == 0) own.abort("\"quoted\"\n\xFF");
    EXPECT_TRUE(blames({0}, [&] { own.barrier(); }));
    EXPECT_TRUE(only_file().is_object()) << "it is there before the error is thrown";
  }
  const nlohmann::json record = only_file();
  EXPECT_EQ(record["rank"], rank_);
  EXPECT_EQ(record["error"]["message"], "rank 0 aborted the group: \"quoted\"\n\uFFFD");
  EXPECT_EQ(std::ranges::count_if(record["operations"],
                                  [](const auto& entry) {
                                    return entry["operation"] == "broadcast of 7 f32 elements from rank 0" &&
                                           entry["state"] == "done";
                                  }),
            1);
  std::filesystem::remove_all(folder);
}

TEST_P(Failures, AbortFromAnotherThreadEndsAWait) {
  if (size_ == 1) GTEST_SKIP() << "needs another rank";
  const ProcessGroup own = new_group();
  const Buffer data = machine().buffer(Values(10, 1));
  // Warm up, because NCCL blocks the first call until all ranks have made it.
  own.allreduce(data).synchronize();
  world::barrier();
  if (rank_ != last_) {
    const Work work = own.allreduce(data);
    const std::jthread other([&] { std::this_thread::sleep_for(200ms), own.abort("enough"); });
    EXPECT_TRUE(throws<GroupError>([&] { work.synchronize(); }, {"enough"}));
    // An aborted NCCL kernel exits as if it had finished. Give it time to exit, and check that `done` still throws.
    std::this_thread::sleep_for(100ms);
    EXPECT_TRUE(throws<GroupError>([&] { return work.done(); }, {"enough"}));
  }
  world::barrier();
  own.abort("the test is over");
}

GRADSYNC_RUN_ON(Failures, all_setups());

}  // namespace
}  // namespace gradsync::test
