// Counts calls of `operator new` on every thread while steady-state steps run on the host. This test is a separate
// program, because it replaces that operator.
#include <atomic>
#include <cstdlib>
#include <new>

#include "tests/support/backward.hpp"

namespace {

std::atomic<std::size_t> allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(std::max<std::size_t>(size, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace gradsync::test {
namespace {

class SteadySteps : public OnEveryRank {};

TEST_P(SteadySteps, AllocateNothing) {
  const std::vector<std::int64_t> counts{3000, 5, 700, 64, 9000, 1};
  for (ReducerOptions options : {ReducerOptions(),
                                 {.storage = Storage::inplace, .find_unused_parameters = true, .compute_norm = true},
                                 {.storage = Storage::staged, .record_timings = true, .wire_dtype = DType::bf16},
                                 {.step_agreement = true, .sharded = true}}) {
    options.first_bucket_bytes = options.bucket_bytes = 2000;
    const std::size_t at_first = allocations;
    Backward backward(group(), machine(), parameters_of(counts), options);
    ASSERT_GT(allocations, at_first);
    const auto run_steps = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        backward->begin();
        for (ParameterId id = counts.size(); id-- > 0;) {
          if (!options.find_unused_parameters || id != static_cast<ParameterId>((step + rank_) % 6)) backward.mark(id);
        }
        std::ignore = backward->finish().used(0);
      }
    };
    run_steps(3);
    const std::size_t before = allocations;
    run_steps(200);
    EXPECT_EQ(allocations - before, 0U) << name_of(options.storage);
  }
}

std::vector<Setup> host_setups() {
  std::vector<Setup> setups = all_setups();
  std::erase_if(setups, [](const Setup& setup) { return setup.on_device; });
  return setups;
}

GRADSYNC_RUN_ON(SteadySteps, host_setups());

}  // namespace
}  // namespace gradsync::test
