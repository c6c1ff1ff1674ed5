// The manual's C++ samples that are in no example. test_docs.py holds the pages to this text.
#include <algorithm>
#include <numeric>

#include <gradsync/mpi.hpp>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

TEST(Samples, StepAgreement) {
  struct Batch {
    std::int64_t number;
    double tokens;
  };
  struct {
    void update(const Step& step) { numbers.push_back(step.number()); }
    std::vector<std::int64_t> numbers;
  } optimizer;
  const auto data = world::rank() == 0 ? std::vector<Batch>{{5, 10}, {6, 20}, {7, 30}} : std::vector<Batch>{{5, 15}};
  Reducer reducer(make_mpi_group(MPI_COMM_WORLD), parameters_of({1}), {.step_agreement = true});
  const auto try_backward = [&](const Batch& batch) {
    reducer.mark_ready(0);
    return batch.number != 6;
  };

  for (const auto& batch : data) {  // ranks may have different numbers of batches
    reducer.begin({.step = batch.number, .weight = batch.tokens});
    const bool fitted = try_backward(batch);  // calls the hooks
    const auto step = fitted ? reducer.finish() : reducer.abandon();
    if (step.reduced()) optimizer.update(step);
    reducer.zero_gradients();
  }
  while (const auto step = reducer.join()) {  // until all ranks are out of data
    if (step->reduced()) optimizer.update(*step);
    reducer.zero_gradients();
  }

  EXPECT_EQ(optimizer.numbers, (std::vector<std::int64_t>{5, 7}));
}

TEST(Samples, AHookAndResultsBucketByBucket) {
  const ProcessGroup group = make_mpi_group(MPI_COMM_WORLD);
  std::vector<float> seen;
  const auto update = [&](ParameterId /*id*/, const Gradient& gradient) {
    seen.push_back(*static_cast<float*>(gradient.data));
  };
  ReducerOptions options{.first_bucket_bytes = 1, .bucket_results = true};

  options.comm_hook = {"mean", [](const gradsync::GradBucket& bucket, const gradsync::ProcessGroup& ranks) {
                         ranks.allreduce(bucket.buffers, {.op = gradsync::ReduceOp::mean}).wait();
                       }};

  Reducer reducer(group, parameters_of({1, 1}), options);
  reducer.begin();
  for (const ParameterId id : {0U, 1U}) {
    *static_cast<float*>(reducer.gradient(id).data) = static_cast<float>(id) * static_cast<float>(group.rank() * 2);
    reducer.mark_ready(id);
  }

  while (const auto bucket = reducer.next_bucket()) {  // while the later buckets still travel
    for (std::size_t i = 0; i < bucket->parameters.size(); ++i) update(bucket->parameters[i], bucket->gradients[i]);
  }
  reducer.finish();

  EXPECT_EQ(seen, (std::vector<float>{static_cast<float>(group.size() - 1), 0}));
}

TEST(Samples, SparseRows) {
  const ProcessGroup group = make_mpi_group(MPI_COMM_WORLD);
  std::vector<std::int64_t> tokens{70, 3, 70};
  std::vector<float> rows(tokens.size() * 64, 1);

  gradsync::Reducer reducer(group, {{.name = "embedding", .shape = {1'000'000, 64}, .sparse_rows = 4096}});
  reducer.begin();
  const gradsync::SparseRows own{{tokens.data(), tokens.size(), gradsync::DType::i64}, {rows.data(), rows.size()}};
  reducer.mark_ready(0, {.rows = own});
  const auto [indices, values] = reducer.finish().rows(0);  // every row that any rank has, once

  ASSERT_EQ(std::pair(indices.count, values.count), std::pair(2UL, 128UL));
  EXPECT_EQ(static_cast<const float*>(values.data)[64], 2);
}

TEST(Samples, TimeoutExtension) {
  using namespace std::chrono_literals;
  const ProcessGroup group = make_mpi_group(MPI_COMM_WORLD);
  const Allocation checkpoints = group.allocate(sizeof(float));
  auto* const count = static_cast<float*>(checkpoints.data());
  const auto write_checkpoint = [&] { ++*count; };

  if (group.rank() == 0) {
    const gradsync::TimeoutExtension extension(group, 1h);
    write_checkpoint();
  }

  group.allreduce(checkpoints.as(DType::f32)).wait();
  EXPECT_EQ(*count, 1);
}

TEST(Samples, TheShardsOfTheWorkedExample) {
  if (world::size() != 4) return;
  const Reducer reducer(make_mpi_group(MPI_COMM_WORLD), parameters_of({1000, 130, 10}), {.sharded = true});
  const auto counts = [&](ParameterId id) {
    return std::array{reducer.shard(id, 0).count, reducer.shard(id, 1).count, reducer.shard(id, 2).count,
                      reducer.shard(id, 3).count};
  };
  EXPECT_EQ(counts(0), (std::array<std::size_t, 4>{256, 256, 256, 232}));
  EXPECT_EQ(counts(1), (std::array<std::size_t, 4>{64, 64, 2, 0}));
  EXPECT_EQ(counts(2), (std::array<std::size_t, 4>{10, 0, 0, 0}));
}

/// Optimiser state, with a vector for each parameter.
using StateByParameter = std::vector<std::vector<float>>;

StateByParameter gather_state(Reducer& reducer, const std::vector<Parameter>& parameters,
                              const StateByParameter& shards) {
  std::vector<std::vector<float>> whole(parameters.size());
  std::vector<gradsync::Buffer> buffers;
  for (gradsync::ParameterId id = 0; id < parameters.size(); ++id) {
    whole[id].resize(gradsync::element_count(parameters[id]));
    std::ranges::copy(shards[id], whole[id].data() + reducer.shard(id).begin);
    buffers.push_back({whole[id].data(), whole[id].size(), gradsync::DType::f32, gradsync::Device::host()});
  }
  reducer.allgather_shards(buffers).synchronize();  // every rank now has all of `whole`, and one writes it
  return whole;
}

StateByParameter keep_own_shards(const Reducer& reducer, const StateByParameter& whole) {
  std::vector<std::vector<float>> shards(whole.size());
  for (gradsync::ParameterId id = 0; id < whole.size(); ++id) {
    const gradsync::Shard own = reducer.shard(id);
    const float* first = whole[id].data() + own.begin;
    shards[id].assign(first, first + own.count);
  }
  return shards;
}

TEST(Samples, ShardsAreResumedOnAnotherWorldSize) {
  const std::vector<Parameter> parameters = parameters_of({1000, 130, 10});
  StateByParameter expected;
  for (const Parameter& parameter : parameters) {
    std::vector<float>& values = expected.emplace_back(element_count(parameter));
    std::iota(values.begin(), values.end(), 1.0F);
  }
  const ProcessGroup group = make_mpi_group(MPI_COMM_WORLD);
  Reducer before(group, parameters, {.sharded = true});
  const StateByParameter checkpoint = gather_state(before, parameters, keep_own_shards(before, expected));

  if (const auto smaller = group.split(group.rank() == 0 ? -1 : 0)) {
    Reducer after(*smaller, parameters, {.sharded = true});
    EXPECT_EQ(gather_state(after, parameters, keep_own_shards(after, checkpoint)), expected);
  }
  EXPECT_EQ(checkpoint, expected);
}

}  // namespace
}  // namespace gradsync::test
