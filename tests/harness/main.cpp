// Runs GoogleTest on every rank of an MPI job and merges the results. Rank 0 reports each test once, and a failure on
// any rank fails the test on all. A test that takes longer than GRADSYNC_TEST_LIMIT seconds ends the job.
#include <gtest/gtest.h>
#include <mpi.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <string>
#include <thread>

#include "tests/harness/setups.hpp"
#include "tests/harness/world.hpp"
#include "tests/support/tally.hpp"

namespace gradsync::test {
namespace {

/// Ends the process unless this object is destroyed within the time limit. mpirun then ends the other ranks.
class TimeLimit {
 public:
  explicit TimeLimit(const std::string& what) {
    const char* given = std::getenv("GRADSYNC_TEST_LIMIT");
    const int seconds = given == nullptr ? 90 : std::stoi(given);
    thread_ = std::thread([what, seconds, rank = world::rank(), ended = ended_.get_future()] {
      if (ended.wait_for(std::chrono::seconds(seconds)) == std::future_status::ready) return;
      std::fprintf(stderr, "HUNG %s: rank %d is still in it after %d s\n", what.c_str(), rank, seconds);
      std::_Exit(1);
    });
  }
  ~TimeLimit() {
    ended_.set_value();
    thread_.join();
  }
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;

 private:
  std::promise<void> ended_;
  std::thread thread_;
};

std::string name_of(const testing::TestInfo& test) { return std::string(test.test_suite_name()) + "." + test.name(); }

class ResultMerger final : public testing::EmptyTestEventListener {
 public:
  explicit ResultMerger(Tally& tally) : tally_(tally) {}

 private:
  void OnTestStart(const testing::TestInfo& test) override {
    limit_.emplace(name_of(test));
    name_ = name_of(test);
  }

  // Each rank prints its own failures at once, because a failure may make the test hang before the results are merged.
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (!result.failed()) return;
    std::printf("rank %d, %s\n%s:%d: %s\n", rank_, name_.c_str(),
                result.file_name() == nullptr ? "" : result.file_name(), result.line_number(), result.message());
    std::fflush(stdout);
  }

  void OnTestEnd(const testing::TestInfo& test) override {
    std::string failed_on;
    for (const std::string& rank : world::gather(test.result()->Failed() ? " " + std::to_string(rank_) : "")) {
      failed_on += rank;
    }
    const bool ran = world::all(!test.result()->Skipped());
    std::string verdict = ran ? "ok" : "skipped";
    if (failed_on.empty()) {
      ++(ran ? tally_.passed : tally_.skipped);
    } else {
      ++tally_.failed;
      verdict = "FAILED on rank" + failed_on;
    }
    if (rank_ == 0) {
      std::printf("%s: %s (%d ms)\n", name_.c_str(), verdict.c_str(), static_cast<int>(test.result()->elapsed_time()));
      std::fflush(stdout);
    }
    if (!failed_on.empty()) release_shared_groups();
    limit_.reset();
  }

  Tally& tally_;
  int rank_ = world::rank();
  std::string name_;
  std::optional<TimeLimit> limit_;
};

void report(Tally& tally) {
  std::string names;
  for (const std::string& name : skipped_setups()) names += (names.empty() ? "" : ", ") + name;
  if (!names.empty()) ++tally.skipped;
  if (world::rank() != 0) return;
  if (!names.empty()) std::printf("the tests on %s: skipped (no GPU, or too few)\n", names.c_str());
  tally.print();
}

}  // namespace
}  // namespace gradsync::test

int main(int argc, char** argv) {
  using namespace gradsync::test;
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  find_devices();
  setenv("RC_PARAMS", "seed=1", 1);
  testing::InitGoogleTest(&argc, argv);
  Tally tally;
  auto& listeners = testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new ResultMerger(tally));
  const int status = RUN_ALL_TESTS();
  const bool ran = testing::UnitTest::GetInstance()->start_timestamp() != 0;
  if (ran) report(tally);
  {
    const TimeLimit limit("shutting down");
    release_shared_groups();
    MPI_Finalize();
  }
  return status != 0 || !ran ? status : tally.exit_status();
}
