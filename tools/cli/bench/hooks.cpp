// `gradsync bench launch`: times what `mark_ready` costs the calling thread, with and without a bucket launch.
#include "tools/cli/bench/context.hpp"

namespace gradsync::cli {
namespace {

constexpr std::size_t kElements = 64;

/// Times the hooks of `counted` small gradients. One more hook, which is not timed, completes each step.
class HookBench {
 public:
  HookBench(BenchContext& context, std::size_t counted, std::size_t bucket_bytes)
      : context_(context),
        counted_(counted),
        reducer_(context.group, std::vector(counted + 1, Parameter{"hook", {kElements}}),
                 {.first_bucket_bytes = bucket_bytes, .bucket_bytes = bucket_bytes}) {}

  double time(std::size_t iterations) {
    double total_us = 0;
    for (std::size_t i = 0; i < iterations; ++i) {
      reducer_.begin();
      const auto start = std::chrono::steady_clock::now();
      for (ParameterId id = counted_; id > 0; --id) reducer_.mark_ready(id);
      total_us += BenchContext::microseconds_since(start);
      reducer_.mark_ready(0);
      reducer_.finish().synchronize();
      context_.watch.note_progress();
    }
    return total_us / static_cast<double>(counted_);
  }

  std::uint64_t count_wrong() {
    const Buffer checked{reducer_.gradient(1).data, kElements, DType::f32, context_.group.device()};
    context_.pattern.write(checked, context_.pattern.to_average(context_.group.rank()));
    time(1);
    return context_.total(context_.pattern.count_wrong_mean(checked, context_.pattern.sum()));
  }

 private:
  BenchContext& context_;
  std::size_t counted_;
  Reducer reducer_;
};

void measure_hooks(BenchContext& context, const char* what, HookBench& hooks, const TimedLoop& peer) {
  const auto runs = context.alternate({[&](std::size_t iterations) { return hooks.time(iterations); }, peer});
  context.table.add({.what = what,
                     .size_bytes = kElements * sizeof(float),
                     .count = kElements,
                     .wrong = hooks.count_wrong(),
                     .ours = runs[0],
                     .peer = context.peer_name(Collective::allreduce),
                     .theirs = runs[1]});
}

}  // namespace

void bench_launch(BenchContext& context) {
  HookBench quiet(context, 4096, std::size_t{1} << 30);
  measure_hooks(context, "quiet hook", quiet, {});

  constexpr std::size_t kLaunches = 32;
  HookBench launching(context, kLaunches, 1);
  const Allocation memory = context.group.allocate(kElements * sizeof(float));
  const TimedLoop bare_calls = [&, buffer = memory.as(DType::f32)](std::size_t iterations) {
    double total_us = 0;
    for (std::size_t i = 0; i < iterations; ++i) {
      const auto start = std::chrono::steady_clock::now();
      for (std::size_t call = 0; call < kLaunches; ++call) context.vendor->run(Collective::allreduce, buffer, buffer);
      total_us += BenchContext::microseconds_since(start);
      context.memory.wait();
      context.watch.note_progress();
    }
    return total_us / kLaunches;
  };
  measure_hooks(context, "launching hook", launching, context.vendor ? bare_calls : TimedLoop());
}

}  // namespace gradsync::cli
