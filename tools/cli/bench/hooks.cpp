// What a hook costs the thread that calls it.
#include "tools/cli/bench/context.hpp"

namespace gradsync::cli {
namespace {

constexpr std::size_t kElements = 64;

/// Hooks of small gradients. The last one of each step is not counted.
class Hooks {
 public:
  Hooks(Rig& rig, std::size_t counted, std::size_t bucket_bytes)
      : rig_(rig),
        counted_(counted),
        reducer_(rig.group, std::vector(counted + 1, Parameter{"hook", {kElements}}),
                 {.first_bucket_bytes = bucket_bytes, .bucket_bytes = bucket_bytes}) {}

  double time(std::size_t iterations) {
    double total_us = 0;
    for (std::size_t i = 0; i < iterations; ++i) {
      reducer_.begin();
      const auto start = std::chrono::steady_clock::now();
      for (ParameterId id = counted_; id > 0; --id) reducer_.mark_ready(id);
      total_us += Rig::microseconds_since(start);
      reducer_.mark_ready(0);
      reducer_.finish().synchronize();
      rig_.watch.note_progress();
    }
    return total_us / static_cast<double>(counted_);
  }

  std::uint64_t count_wrong() {
    const Buffer checked{reducer_.gradient(1).data, kElements, DType::f32, rig_.group.device()};
    rig_.pattern.write(checked, rig_.pattern.to_average(rig_.group.rank()));
    time(1);
    return rig_.total(rig_.pattern.count_wrong_mean(checked, rig_.pattern.sum()));
  }

 private:
  Rig& rig_;
  std::size_t counted_;
  Reducer reducer_;
};

void measure_hooks(Rig& rig, const char* what, Hooks& hooks, const Contender& peer) {
  const auto runs = rig.alternate({[&](std::size_t iterations) { return hooks.time(iterations); }, peer});
  rig.table.add({.what = what,
                 .size_bytes = kElements * sizeof(float),
                 .count = kElements,
                 .wrong = hooks.count_wrong(),
                 .ours = runs[0],
                 .peer = rig.vendor->name_of(Collective::allreduce),
                 .theirs = runs[1]});
}

}  // namespace

void bench_launch(Rig& rig) {
  Hooks quiet(rig, 4096, std::size_t{1} << 30);
  measure_hooks(rig, "quiet hook", quiet, {});

  constexpr std::size_t kLaunches = 32;
  Hooks launching(rig, kLaunches, 1);
  const Allocation memory = rig.group.allocate(kElements * sizeof(float));
  measure_hooks(rig, "launching hook", launching, [&, buffer = memory.as(DType::f32)](std::size_t iterations) {
    double total_us = 0;
    for (std::size_t i = 0; i < iterations; ++i) {
      const auto start = std::chrono::steady_clock::now();
      for (std::size_t call = 0; call < kLaunches; ++call) rig.vendor->run(Collective::allreduce, buffer, buffer);
      total_us += Rig::microseconds_since(start);
      rig.memory.wait();
      rig.watch.note_progress();
    }
    return total_us / kLaunches;
  });
}

}  // namespace gradsync::cli
