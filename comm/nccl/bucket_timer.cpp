#include "comm/nccl/bucket_timer.hpp"

namespace gradsync::detail::nccl {
namespace {

struct Events {
  cuda::Event start{cuda::Event::Timed::yes};
  cuda::Event end{cuda::Event::Timed::yes};
};

Events& events_of(Timing& timing) {
  if (!timing.events) timing.events = std::make_shared<Events>();
  return *static_cast<Events*>(timing.events.get());
}

}  // namespace

void BucketTimer::mark_start(Timing& timing, Stream stream) { events_of(timing).start.record(stream); }
void BucketTimer::mark_end(Timing& timing, Stream stream) { events_of(timing).end.record(stream); }

void BucketTimer::read(std::span<Timing* const> timings, const Wait& wait) {
  const std::lock_guard lock(mutex_);
  now_.record(idle_.view());
  if (!wait.until([&] { return now_.reached(); })) wait.time_out("the device does not respond");
  const auto now = Clock::now();
  const auto time_of = [&](const cuda::Event& event) {
    const std::chrono::duration<double, std::micro> age(now_.microseconds_since(event));
    return now - std::chrono::duration_cast<Clock::duration>(age);
  };
  for (Timing* timing : timings) {
    timing->started = time_of(events_of(*timing).start);
    timing->done = time_of(events_of(*timing).end);
  }
}

}  // namespace gradsync::detail::nccl
