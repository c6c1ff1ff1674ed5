// The manual's C++ samples that are in no example. test_docs.py holds the pages to this text.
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

}  // namespace
}  // namespace gradsync::test
