#include <cmath>

#include "tests/harness/setups.hpp"

namespace gradsync::test {
namespace {

class Reductions : public OnEveryRank {
 protected:
  void check_allreduce(const Buffer& buffer, const ReduceOptions& options) {
    SCOPED_TRACE(testing::Message() << buffer.count << " of " << name_of(buffer.dtype));
    const auto all = terms(buffer.count, buffer.count, buffer.dtype);
    machine().write(buffer, all[self_]);
    group().allreduce(buffer, options).wait();
    const Values got = machine().read(buffer);
    const bool rounds = options.op <= ReduceOp::mean && buffer.dtype <= DType::bf16;
    EXPECT_TRUE(is_reduction(got, all, buffer.dtype, options, exact() || options.deterministic || !rounds));
    EXPECT_TRUE(same_on_all_ranks(got));
  }

  void check_every_float(const ReduceOptions& options) {
    const Allocation allocation = group().allocate(5004 * sizeof(double));
    for (const DType dtype : kFloats) {
      for (const std::size_t count : {0U, 1U, 67U, 5003U}) {
        check_allreduce(machine().buffer(Values(count), dtype), options);
        check_allreduce(part(allocation.as(dtype), 1, count), options);
      }
    }
  }

  Values allreduced(const Values& own, DType dtype, const ReduceOptions& options) {
    const Buffer buffer = machine().buffer(own, dtype);
    group().allreduce(buffer, options).wait();
    return machine().read(buffer);
  }
};

TEST_P(Reductions, Sum) { check_every_float({.op = ReduceOp::sum}); }
TEST_P(Reductions, Mean) { check_every_float({.op = ReduceOp::mean}); }
TEST_P(Reductions, ScaledMean) { check_every_float({.op = ReduceOp::mean, .scale = -0.3}); }
TEST_P(Reductions, DeterministicMean) { check_every_float({.op = ReduceOp::mean, .deterministic = true}); }
TEST_P(Reductions, DeterministicScaledSum) { check_every_float({.scale = 1.7, .deterministic = true}); }

TEST_P(Reductions, MinimaMaximaAndIntegers) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::i64, DType::i32, DType::u8}) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max}) {
      if (op == ReduceOp::sum && dtype == DType::u8 && size_ > 8) continue;
      check_allreduce(machine().buffer(Values(3001), dtype), {.op = op});
    }
  }
}

TEST_P(Reductions, AListOfMixedTypesAndMemories) {
  const Allocation allocation = group().allocate(4000);
  const std::vector<Buffer> buffers{machine().buffer(Values(700)),
                                    allocation.as(DType::f32),
                                    machine().buffer({}),
                                    machine().buffer(Values(3)),
                                    machine().buffer(Values(9), DType::f16),
                                    machine().buffer(Values(1500), DType::f64)};
  for (const bool deterministic : {false, true}) {
    const ReduceOptions options{.op = ReduceOp::mean, .deterministic = deterministic};
    for (const Buffer& b : buffers) machine().write(b, terms(b.count, b.count, b.dtype)[self_]);
    group().allreduce(buffers, options).wait();
    for (const Buffer& b : buffers) {
      EXPECT_TRUE(is_reduction(machine().read(b), terms(b.count, b.count, b.dtype), b.dtype, options,
                               exact() || deterministic));
    }
  }
}

TEST_P(Reductions, RanksMayPassDifferentPartsOfAnAllocation) {
  const Allocation allocation = group().allocate((1000 + ranks_) * sizeof(float));
  check_allreduce(part(allocation.as(DType::f32), self_, 1000), {.op = ReduceOp::mean});
}

TEST_P(Reductions, InfAndNanSurvive) {
  const Values special{HUGE_VAL, -HUGE_VAL, std::nan("")};
  for (const DType dtype : kFloats) {
    for (const bool deterministic : {false, true}) {
      const Values own = rank_ == size_ - 1 ? special : Values(3, 1);
      EXPECT_TRUE(same(allreduced(own, dtype, {.op = ReduceOp::mean, .deterministic = deterministic}), special));
    }
  }
}

TEST_P(Reductions, TheMeanOfTheLargestF16IsFinite) {
  const Values largest{65504, -65504};
  const ReduceOptions mean{.op = ReduceOp::mean};
  EXPECT_TRUE(is_reduction(allreduced(largest, DType::f16, mean), {ranks_, largest}, DType::f16, mean, exact()));
}

// ncclAvg on 3 ranks would multiply by 1/3 rounded to bf16, which makes the mean 0.2% too large.
TEST_P(Reductions, TheMeanOfBf16IsUnbiased) {
  Values own(4096);
  for (std::size_t i = 0; i < own.size(); ++i)
    own[i] = 1 + (static_cast<double>((i * (2 * self_ + 1) / (self_ + 1)) % 128) / 128);
  const Values got = allreduced(own, DType::bf16, {.op = ReduceOp::mean});
  const Values wide = allreduced(own, DType::f64, {.op = ReduceOp::mean});
  double excess = 0;
  for (std::size_t i = 0; i < got.size(); ++i) excess += (got[i] / wide[i]) - 1;
  EXPECT_NEAR(excess / static_cast<double>(got.size()), 0, 0.0008);
}

TEST_P(Reductions, ReduceScatter) {
  constexpr std::size_t kCount = 2500;
  for (const ReduceOptions& options : {ReduceOptions{},
                                       {.op = ReduceOp::mean},
                                       {.op = ReduceOp::max},
                                       {.scale = 0.25},
                                       {.op = ReduceOp::mean, .deterministic = true}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      std::vector<Values> all = terms(1, kCount * ranks_, dtype);
      const Buffer input = machine().buffer(all[self_], dtype);
      const Buffer separate = machine().buffer(Values(kCount), dtype);
      for (Values& term : all) term = Values(&term[self_ * kCount], &term[self_ * kCount] + kCount);
      for (const Buffer& output : {separate, part(input, self_ * kCount, kCount)}) {
        group().reduce_scatter(input, output, options).wait();
        EXPECT_TRUE(is_reduction(machine().read(output), all, dtype, options, exact() || options.deterministic));
      }
    }
  }
}

TEST_P(Reductions, ReduceScatterOfAListOfMixedTypes) {
  constexpr std::size_t kCount = 700;
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  std::vector<std::vector<Values>> own_terms;
  for (const DType dtype : {DType::f32, DType::f16, DType::f32, DType::bf16, DType::f16}) {
    std::vector<Values>& all = own_terms.emplace_back(terms(inputs.size(), kCount * ranks_, dtype));
    inputs.push_back(machine().buffer(all[self_], dtype));
    outputs.push_back(machine().buffer(Values(kCount), dtype));
    for (Values& term : all) term = Values(&term[self_ * kCount], &term[self_ * kCount] + kCount);
  }
  const ReduceOptions mean{.op = ReduceOp::mean};
  group().reduce_scatter(inputs, outputs, mean).wait();
  group().reduce_scatter(std::vector<Buffer>(), std::vector<Buffer>()).wait();
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    EXPECT_TRUE(is_reduction(machine().read(outputs[i]), own_terms[i], outputs[i].dtype, mean, exact())) << i;
  }
}

GRADSYNC_RUN_ON(Reductions, all_setups());

}  // namespace
}  // namespace gradsync::test
