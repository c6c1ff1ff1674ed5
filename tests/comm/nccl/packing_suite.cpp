// Tests every packing mode on buckets with awkward sizes and layouts.
#include <numeric>
#include <random>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class Packing : public OnEveryRank {
 protected:
  /// Returns small integers, whose sums are exact in every type.
  static Values pattern(std::size_t count, ParameterId id, int step, int factor) {
    Values values(count);
    for (std::size_t i = 0; i < count; ++i)
      values[i] = factor * (static_cast<double>(((i * 7) + (id * 3) + static_cast<std::size_t>(step)) % 11) - 5);
    return values;
  }

  void expect_sums(const std::vector<Parameter>& parameters, ReducerOptions options) {
    options.op = ReduceOp::sum;
    options.first_bucket_bytes = options.bucket_bytes = 9000;
    Backward backward(group(), machine(), parameters, options);
    // The hooks fire in a shuffled order, so that each rebuilt bucket consists of many separate ranges of memory.
    std::vector<ParameterId> order(parameters.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937(1));
    for (int step = 0; step < 2; ++step) {
      for (const ParameterId id : order)
        machine().write(backward.gradient(id), pattern(backward.gradient(id).count, id, step, rank_ + 1));
      backward->begin();
      for (const ParameterId id : order) backward.mark(id);
      const Step done = backward->finish();
      for (const ParameterId id : order) {
        const auto [begin, count] = backward->shard(id);
        const Values all = pattern(backward.gradient(id).count, id, step, size_ * (size_ + 1) / 2);
        const auto first = all.begin() + static_cast<std::ptrdiff_t>(begin);
        ASSERT_EQ(machine().read(part(as_buffer(done.gradient(id)), begin, count)),
                  Values(first, first + static_cast<std::ptrdiff_t>(count)))
            << "parameter " << id << " in step " << step;
      }
    }
  }
};

TEST_P(Packing, EveryModeGivesTheSums) {
  // Some of these counts divide evenly among the ranks, one takes several rounds, and the many small ones share
  // buckets.
  std::vector<std::int64_t> counts{1536, 1537, 0, 21'001, 3072, 1100};
  counts.insert(counts.end(), 20, 5);
  std::vector<Parameter> parameters = parameters_of(counts);
  int turn = 0;
  for (const auto& [dtype, wire] : {std::pair<DType, std::optional<DType>>{DType::f32, {}},
                                    {DType::f32, DType::bf16},
                                    {DType::f16, {}},
                                    {DType::bf16, DType::f32}}) {
    for (Parameter& parameter : parameters) parameter.dtype = dtype;
    for (const Storage storage : kStorages) {
      for (const bool sharded : {false, true}) {
        const bool deterministic = ++turn % 5 == 0;
        SCOPED_TRACE(testing::Message() << name_of(dtype) << ", " << name_of(storage) << ", turn " << turn);
        expect_sums(parameters,
                    {.storage = storage, .deterministic = deterministic, .sharded = sharded, .wire_dtype = wire});
      }
    }
  }
}

TEST_P(Packing, BucketsOfSeveralTypesShareThePipeline) {
  std::vector<Parameter> parameters = parameters_of({5000, 4700, 2400, 4800, 2500, 30, 6000, 1200});
  for (ParameterId id = 0; id < parameters.size(); ++id)
    parameters[id].dtype = std::array{DType::f16, DType::f32, DType::bf16, DType::f64}.at(id % 4);
  expect_sums(parameters, {.wire_dtype = DType::bf16});
}

GRADSYNC_RUN_ON(Packing, std::vector{all_setups()[2]});

}  // namespace
}  // namespace gradsync::test
