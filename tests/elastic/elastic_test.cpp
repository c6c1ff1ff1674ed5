// Tests the rules of an elastic job, with ranks that are threads. recovery_campaign.py has the faults of whole
// processes.
#include <gtest/gtest.h>

#include <atomic>
#include <mutex>
#include <thread>

#include <gradsync/elastic.hpp>

#include "tests/support/throws.hpp"

namespace gradsync::test {
namespace {

using namespace std::chrono_literals;
using Hook = std::function<void(const Turn&)>;

/// One process of a job. Each step adds the numbers of its batches to the weight.
struct Trainee {
  explicit Trainee(const ElasticOptions& options, std::int64_t count = 1)
      : job(options), reducer(job.group(), {{.shape = {count}}}, {.op = ReduceOp::sum}) {
    job.keep(reducer);
    job.keep(Buffer{&weight, 1});
  }

  bool train(std::int64_t end, const Hook& in_compute = {}, const Hook& in_update = {}) {
    const auto compute = [&](const Turn& turn) {
      if (in_compute) in_compute(turn);
      *gradient = static_cast<float>(turn.batch);
      reducer.begin();
      reducer.mark_ready(0);
      reducer.finish();
    };
    return job.run(end, compute, [&](const Turn& turn) {
      weight += *gradient;
      if (in_update) in_update(turn);
    });
  }

  float weight = 0;
  ElasticJob job;
  Reducer reducer;
  float* gradient = static_cast<float*>(reducer.gradient(0).data);
};

float sum_of_batches(int count) { return static_cast<float>(count * (count - 1)) / 2; }

Hook throwing_in(std::int64_t step) {
  return [step](const Turn& turn) {
    if (turn.step == step) throw std::out_of_range("no such sample");
  };
}

class Elastic : public testing::Test {
 protected:
  static void on_threads(int count, const std::function<void(int)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(static_cast<std::size_t>(count));
    for (int rank = 0; rank < count; ++rank) threads.emplace_back(body, rank);
  }

  ElasticOptions options(int rank, int size, Recovery recovery = Recovery::shrink, int min_size = 1) {
    const auto sink = [this](LogLevel /*level*/, int /*rank*/, std::string_view line) {
      const std::lock_guard lock(mutex_);
      if (line.find("going on") != std::string_view::npos) recoveries_.emplace_back(line);
    };
    return {.init = {.timeout = 60s, .diagnostics = {.log_sink = sink}, .rank = rank, .size = size, .store = store_},
            .recovery = recovery,
            .min_size = min_size};
  }

  Store store_ = memory_store();
  std::mutex mutex_;
  std::vector<std::string> recoveries_;
};

TEST_F(Elastic, AloneItNeedsNoLauncher) {
  Trainee trainee({.first_step = 7, .first_batch = 100});
  EXPECT_TRUE(trainee.train(9));
  EXPECT_EQ(trainee.weight, 201);
}

TEST_F(Elastic, ShrinkingUsesEachBatchOnceAndLogsOneLine) {
  std::atomic<int> reporters = 0;
  on_threads(3, [&](int rank) {
    Trainee trainee(options(rank, 3));
    if (rank == 0) {
      EXPECT_TRUE(throws<std::out_of_range>([&] { trainee.train(5, throwing_in(2)); }));
      return;
    }
    reporters += trainee.train(5) ? 1 : 0;
    EXPECT_EQ(trainee.weight, sum_of_batches((2 * 3) + (3 * 2)));
    EXPECT_EQ(trainee.job.group().rank(), rank - 1);
    EXPECT_EQ(trainee.reducer.gradient(0).data, trainee.gradient);
  });
  EXPECT_EQ(reporters, 1);
  ASSERT_EQ(recoveries_.size(), 1);
  EXPECT_TRUE(
      recoveries_[0].starts_with("rank 0 was lost (it threw: no such sample); going on from step 2 with 2 ranks"))
      << recoveries_[0];
}

TEST_F(Elastic, AReplacementGetsTheStateAndNotHalfAnUpdate) {
  on_threads(3, [&](int rank) {
    if (rank == 0) {
      EXPECT_TRUE(
          throws<std::out_of_range>([&] { Trainee(options(0, 3, Recovery::replace)).train(5, {}, throwing_in(2)); }));
    }
    Trainee trainee(options(rank, 3, Recovery::replace));
    trainee.weight = rank == 0 ? -1 : 0;
    trainee.train(5);
    EXPECT_EQ(trainee.weight, sum_of_batches(15));
  });
}

TEST_F(Elastic, SavingAndLoadingMayTakeLongerThanTheTimeout) {
  on_threads(2, [&](int rank) {
    ElasticOptions own = options(rank, 2);
    own.init.timeout = 2s;
    Trainee trainee(own);
    const auto dawdle = [] { std::this_thread::sleep_for(2500ms); };
    trainee.job.keep(StateCallbacks{[&] { return dawdle(), ""; }, [&](const std::string& /*saved*/) { dawdle(); }});
    EXPECT_FALSE(trainee.job.progress());
    trainee.train(2);
  });
  EXPECT_EQ(recoveries_, std::vector<std::string>());
}

TEST_F(Elastic, TheSuccessorOfAReporterThatHasFailedSaysSo) {
  const auto fail_to_save = [&] {
    Trainee trainee(options(0, 1));
    if (trainee.train(2)) throw std::out_of_range("the disk is full");
  };
  EXPECT_TRUE(throws<std::out_of_range>(fail_to_save));
  EXPECT_TRUE(throws<GroupError>([&] { Trainee(options(0, 1)).train(2); }, {"was to report the result"}));
}

TEST_F(Elastic, WithTooFewLeftTheSurvivorsStopWithTheirState) {
  for (const Recovery recovery : {Recovery::shrink, Recovery::replace}) {
    store_ = memory_store();
    on_threads(3, [&](int rank) {
      ElasticOptions own = options(rank, 3, recovery, 3);
      own.replacement_timeout = recovery == Recovery::replace ? 3s : 60s;
      Trainee trainee(own);
      if (rank == 1) {
        EXPECT_TRUE(throws<std::out_of_range>([&] { trainee.train(5, throwing_in(2)); }));
        return;
      }
      EXPECT_TRUE(throws<GroupError>([&] { trainee.train(5); }, {"has stopped", "2 of the 3 ranks"}));
      const ElasticProgress progress = trainee.job.progress().value_or(ElasticProgress());
      EXPECT_GE(progress.step, 1);
      EXPECT_EQ(trainee.weight, sum_of_batches(static_cast<int>(progress.batch)));
    });
  }
}

TEST_F(Elastic, WithoutTheStoreTheSurvivorStopsWithItsState) {
  std::atomic<bool> is_gone = false;
  store_.get = [&, get = store_.get](const std::string& key) {
    if (is_gone) throw std::runtime_error("it is unmounted");
    return get(key);
  };
  std::atomic<int> in_step = 0;
  const Hook meet = [&](const Turn& turn) { in_step += turn.step == 2 ? 1 : 0; };
  on_threads(2, [&](int rank) {
    Trainee trainee(options(rank, 2));
    if (rank == 0) {
      EXPECT_TRUE(throws<GroupError>([&] { trainee.train(5, meet); }, {"without its store", "unmounted"}));
      EXPECT_EQ(trainee.weight, sum_of_batches(4));
      return;
    }
    const Hook fail = [&](const Turn& turn) {
      while (turn.step == 2 && in_step == 0) std::this_thread::yield();
      is_gone = turn.step == 2;
      throwing_in(2)(turn);
    };
    EXPECT_TRUE(throws<std::out_of_range>([&] { trainee.train(5, fail); }));
  });
}

TEST_F(Elastic, AMismatchedModelIsNotRetried) {
  on_threads(2, [&](int rank) {
    EXPECT_TRUE(throws<Error>([&] { Trainee(options(rank, 2), 1 + rank).train(5); }, {"differ", "Reducers"}));
  });
}

TEST_F(Elastic, AFailureThatLosesNobodyIsRetriedOnce) {
  std::atomic<int> attempts = 0;
  on_threads(2, [&](int rank) {
    Trainee trainee(options(rank, 2));
    const Hook mismatch = [&](const Turn& turn) {
      attempts += turn.rank;
      std::array<float, 2> values{};
      trainee.job.group().allreduce(Buffer{values.data(), static_cast<std::size_t>(1 + turn.rank)}).wait();
    };
    EXPECT_TRUE(throws<GroupError>([&] { trainee.train(5, mismatch); }, {"step 0 has failed twice", "allreduce"}));
  });
  EXPECT_EQ(attempts, 2);
}

TEST_F(Elastic, ACollectiveInTheUpdateIsRejected) {
  on_threads(2, [&](int rank) {
    Trainee trainee(options(rank, 2));
    const Hook barrier = [&](const Turn& /*turn*/) { trainee.job.group().barrier(); };
    EXPECT_TRUE(throws<Error>([&] { trainee.train(5, {}, barrier); }, {"after `commit`"}));
  });
}

TEST_F(Elastic, AStoreServesOneJob) {
  EXPECT_TRUE(Trainee(options(0, 1)).train(2));
  EXPECT_TRUE(throws<Error>([&] { Trainee(options(0, 1)).train(4); }, {"has finished already"}));
}

TEST_F(Elastic, WhatCouldNotBeRecoveredIsRejected) {
  ElasticJob job;
  const std::vector<Parameter> parameters{{.shape = {4}}};
  Reducer sharded(job.group(), parameters, {.sharded = true});
  Reducer by_bucket(job.group(), parameters, {.bucket_results = true});
  Reducer foreign(init(), parameters);
  EXPECT_TRUE(throws<UsageError>([&] { job.keep(sharded); }, {"dies with its rank"}));
  EXPECT_TRUE(throws<UsageError>([&] { job.keep(by_bucket); }, {"half a step"}));
  EXPECT_TRUE(throws<UsageError>([&] { job.keep(foreign); }, {"group()"}));
  EXPECT_TRUE(throws<UsageError>([] { ElasticJob({.init = {.rank = 0, .size = 2}}); }, {"must outlive every rank"}));

  Reducer forgotten(job.group(), parameters);
  ASSERT_TRUE(job.next(1));
  EXPECT_TRUE(throws<GroupError>([&] { forgotten.begin(); }, {"Register each Reducer"}));
  EXPECT_TRUE(throws<UsageError>([&] { job.keep(forgotten); }, {"before the first step"}));
}

}  // namespace
}  // namespace gradsync::test
