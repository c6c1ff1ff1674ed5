// Shows that a new way to reduce a bucket can be added in one file, and runs on every backend without changes to it.
#include "reducer/buckets/options.hpp"
#include "reducer/reducer_core.hpp"
#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

/// Reduces a bucket in two phases, a reduce-scatter and an allgather, with local work before, between and after them.
class TwoPhaseReduction final : public detail::BucketReduction {
 public:
  TwoPhaseReduction(detail::Backend& backend, const detail::GradientStore& store, const ReducerOptions& options,
                    std::atomic<int>& hook_calls)
      : backend_(backend), store_(store), arithmetic_(detail::arithmetic_of(options)), hook_calls_(hook_calls) {}

  void set_plan(const Plan& plan) override { plan_ = plan; }

  detail::Ticket launch(const detail::BucketLaunch& bucket) override {
    namespace op = detail::op;
    const detail::Context& context = backend_.context();
    const std::vector<Buffer> buffers = buffers_of(bucket.index);
    const DType dtype = buffers[0].dtype;
    op::ReduceScatter scatter{{dtype, buffers, arithmetic_, bucket.weights}, detail::Partition::shards(), {}, true};
    for (const Buffer& buffer : buffers) {
      scatter.outputs.push_back(
          detail::Slice::of(buffer, static_cast<std::size_t>(context.size), static_cast<std::size_t>(context.rank)));
    }
    bool first = true;
    const auto submit = [&](auto body) {
      detail::Operation operation{.device = context.device, .body = std::move(body)};
      bucket.stamp(operation, std::exchange(first, false));
      return backend_.submit(operation);
    };
    submit(op::Compute{dtype, {.loads = bucket.copies.loads}});
    submit(scatter);
    submit(op::Compute{.run = [&calls = hook_calls_](detail::LocalWork& /*work*/) { ++calls; }});
    submit(op::AllgatherShards{dtype, buffers});
    return submit(op::Compute{dtype, {.stores = bucket.copies.stores}});
  }

  [[nodiscard]] std::size_t wire_bytes(std::size_t index) const override {
    const std::vector<Buffer> buffers = buffers_of(index);
    return detail::total_count(buffers) * size_of(buffers[0].dtype);
  }

 private:
  [[nodiscard]] std::vector<Buffer> buffers_of(std::size_t index) const {
    std::vector<Buffer> buffers;
    for (const ParameterId id : plan_.buckets[index].parameters)
      buffers.push_back(test::as_buffer(store_.buffer_of(id)));
    return buffers;
  }

  detail::Backend& backend_;
  const detail::GradientStore& store_;
  detail::Arithmetic arithmetic_;
  std::atomic<int>& hook_calls_;
  Plan plan_;
};

class NewReduction : public OnEveryRank {
 protected:
  Reducer make_reducer(const ReducerOptions& options) {
    return detail::ReducerAccess::make(
        group(), parameters_of(counts_), options, [&](auto& backend, auto& /*table*/, auto& store, auto& checked) {
          return std::make_unique<TwoPhaseReduction>(backend, store, checked, hook_calls_);
        });
  }

  const std::vector<std::int64_t> counts_{3000, 5, 700, 1};
  std::atomic<int> hook_calls_ = 0;
};

TEST_P(NewReduction, GivesTheWeightedMeanOfStagedGradientsThatSomeRanksLeaveUnused) {
  Reducer reducer = make_reducer({.storage = Storage::staged,
                                  .find_unused_parameters = true,
                                  .first_bucket_bytes = 1,
                                  .bucket_bytes = 1,
                                  .step_agreement = true});
  // Rank r has weight r + 1 and the gradient 2r + 2, but only rank 0 uses parameter 1.
  double total_weight = 0;
  double weighted_sum = 0;
  for (int rank = 0; rank < size_; ++rank) {
    total_weight += rank + 1;
    weighted_sum += (rank + 1) * 2 * (rank + 1);
  }
  for (int pass = 1; pass <= 3; ++pass) {
    reducer.begin({.weight = rank_ + 1.0});
    for (ParameterId id = 0; id < counts_.size(); ++id) {
      const Values values(static_cast<std::size_t>(counts_[id]), 2.0 * (rank_ + 1));
      if (id != 1 || rank_ == 0) reducer.mark_ready(id, {as_gradient(machine().buffer(values, DType::f32))});
    }
    const Step step = reducer.finish();
    step.synchronize();
    EXPECT_EQ(hook_calls_, pass * std::ssize(counts_));
    for (ParameterId id = 0; id < counts_.size(); ++id) {
      const double mean = (id == 1 ? 2 : weighted_sum) / total_weight;
      const Values result = machine().read(test::as_buffer(step.gradient(id)));
      ASSERT_EQ(std::ssize(result), counts_[id]);
      EXPECT_TRUE(std::ranges::all_of(result, [&](double value) { return std::abs(value - mean) < 1e-5; })) << id;
    }
  }
}

TEST_P(NewReduction, HasATicketForEachBucket) {
  Reducer reducer = make_reducer({.first_bucket_bytes = 1, .bucket_bytes = 1});
  reducer.begin();
  for (ParameterId id = 0; id < counts_.size(); ++id) reducer.mark_ready(id);
  reducer.finish();
  const detail::ReducerCore& core = *detail::ReducerAccess::core(reducer);
  const detail::StepResult& result = core.runner.result();
  ASSERT_EQ(result.buckets.size(), counts_.size());
  EXPECT_EQ(std::ranges::adjacent_find(result.buckets, std::greater_equal()), result.buckets.end());
  EXPECT_LE(result.buckets.back(), result.last);
  for (const detail::Ticket ticket : result.buckets) {
    core.backend->synchronize(ticket);
    EXPECT_TRUE(core.backend->done(ticket));
  }
}

GRADSYNC_RUN_ON(NewReduction, all_setups());

}  // namespace
}  // namespace gradsync::test
