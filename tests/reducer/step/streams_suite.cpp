// Tests how a Reducer is ordered with the caller's streams. Each test writes the gradient on a stream that a `Gate`
// blocks, so a missing wait makes the Reducer or the caller read a stale gradient.
#include <thread>

#include "tests/support/backward.hpp"

namespace gradsync::test {
namespace {

class HookStreams : public OnEveryRank {
 protected:
  static Stream current() { return current_stream(group().device()); }

  /// `pass(backward, write_late)` must run the passes of one step, call `write_late(stream)` once, and return the step.
  /// The result is read on the stream `consumer`.
  template <class Pass>
  void check(Pass pass, std::optional<Stream> consumer = {}) {
    const Buffer fresh = machine().buffer(Values(100, 6));
    const Buffer seen = machine().buffer(Values(100));
    for (const Storage storage : {Storage::views, Storage::staged}) {
      Backward backward(group(), machine(), parameters_of({100}), {.storage = storage, .op = ReduceOp::sum});
      backward.pass(-1).synchronize();
      std::jthread opener;
      const auto write_late = [&](Stream stream) {
        opener = std::jthread([gate = Gate(stream)]() mutable {
          std::this_thread::sleep_for(std::chrono::milliseconds(60));
          gate.open();
        });
        machine().copy(backward.gradient(0), fresh, stream);
      };
      const Step step = pass(backward, write_late);
      machine().copy(seen, as_buffer(step.gradient(0)), consumer);
      EXPECT_TRUE(same(machine().read(seen, consumer), Values(100, 6.0 * size_)));
    }
  }
};

TEST_P(HookStreams, AHookOnAnotherThreadWaitsForTheStreamOfBegin) {
  const Stream consumer = machine().new_stream();
  check(
      [&](Backward& backward, auto write_late) {
        backward->begin();
        write_late(current());
        std::jthread([&] { backward.mark(0); }).join();
        return backward->finish({.stream = consumer});
      },
      consumer);
}

TEST_P(HookStreams, AHookMayNameItsStream) {
  const Stream side = machine().new_stream();
  check([&](Backward& backward, auto write_late) {
    backward->begin();
    write_late(side);
    backward.mark(0, side);
    return backward->finish();
  });
}

TEST_P(HookStreams, AnAccumulatingPassMayRunOnAnotherStream) {
  const Stream side = machine().new_stream();
  check([&](Backward& backward, auto write_late) {
    backward->begin({.sync = false, .stream = side});
    write_late(side);
    backward.mark(0);
    backward->finish();
    backward->begin();
    return backward->finish();
  });
}

TEST_P(HookStreams, FinishWaitsForThePassStreamEvenWithoutParameters) {
  const Buffer fresh = machine().buffer({6});
  const Stream side = machine().new_stream();
  for (const ReducerOptions& options : {ReducerOptions{}, {.step_agreement = true}, {.compute_norm = true}}) {
    const Buffer written = machine().buffer({0});
    Reducer reducer(group(), {}, options);
    reducer.begin({.stream = side});
    const std::jthread opener([gate = Gate(side)]() mutable {
      std::this_thread::sleep_for(std::chrono::milliseconds(60));
      gate.open();
    });
    machine().copy(written, fresh, side);
    reducer.finish();
    EXPECT_EQ(machine().read(written), Values{6});
  }
}

TEST_P(HookStreams, ThePerThreadStreamIsThatOfTheHooksThread) {
  const Stream per_thread(reinterpret_cast<void*>(2));  // NOLINT(performance-no-int-to-ptr): cudaStreamPerThread
  const Buffer fresh = machine().buffer(Values(100, 6));
  Backward backward(group(), machine(), parameters_of({100, 100}), {.op = ReduceOp::sum});
  backward->begin({.stream = per_thread});
  Gate gate(per_thread);
  machine().copy(backward.gradient(0), fresh, per_thread);
  backward.mark(0);
  std::jthread([&] { backward.mark(1); }).join();
  std::this_thread::sleep_for(std::chrono::milliseconds(60));
  gate.open();
  EXPECT_TRUE(backward.holds(backward->finish(), 0, 6.0 * size_));
}

TEST_P(HookStreams, EachPackedBucketWaitsForTheStreamOfItsOwnHook) {
  const Buffer fresh = machine().buffer(Values(100, 6));
  Backward backward(group(), machine(), parameters_of({100, 100}),
                    {.op = ReduceOp::sum, .first_bucket_bytes = 1, .wire_dtype = DType::bf16});
  for (const ParameterId late : {1U, 0U}) {
    backward.pass(-1).synchronize();
    backward->begin();
    std::optional<Gate> gate;
    for (const ParameterId id : {1U, 0U}) {
      if (id == late) gate.emplace(current());
      machine().copy(backward.gradient(id), fresh);
      backward.mark(id);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(60));
    gate.reset();
    EXPECT_TRUE(backward.holds(backward->finish(), late, 6.0 * size_));
  }
}

TEST_P(HookStreams, NcclNeverBlocksTheHostInAStep) {
  if (!GetParam().nccl) GTEST_SKIP() << "under MPI the host takes part";
  Backward backward(group(), machine(), parameters_of({100, 100}), {.find_unused_parameters = true});
  for (int warm_up = 0; warm_up < 2; ++warm_up) backward.pass(1).synchronize();
  Gate gate(current());
  backward->zero_gradients();
  backward->begin();
  backward.mark(0);
  const Step step = backward->finish();
  EXPECT_TRUE(step.used(0));
  gate.open();
  EXPECT_FALSE(step.used(1));
}

TEST_P(HookStreams, AStepFinishesWhileOtherStreamsAreBlocked) {
  Backward backward(group(), machine(), parameters_of({100, 100}), {.storage = Storage::staged, .deterministic = true});
  const Stream other = machine().new_stream();
  Gate gate(other);
  for (int step = 0; step < 2; ++step) EXPECT_TRUE(backward.holds(backward.pass(1), 0, 1));
  EXPECT_FALSE(machine().idle(other));
  gate.open();
}

GRADSYNC_RUN_ON(HookStreams, device_setups());

}  // namespace
}  // namespace gradsync::test
