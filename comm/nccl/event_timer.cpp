#include "comm/nccl/event_timer.hpp"

namespace gradsync::detail::nccl {
namespace {

struct Events {
  cuda::Event start{cuda::Event::Timed::yes};
  cuda::Event end{cuda::Event::Timed::yes};
};

Events& events_of(const Timing& timing) { return *static_cast<Events*>(timing.events.get()); }

}  // namespace

void EventTimer::mark_start(Timing& timing, Stream stream) {
  if (!timing.events) {
    timing.events = std::make_shared<Events>();
    timing.read_events = [this](std::span<Timing* const> timings) { read(timings); };
  }
  events_of(timing).start.record(stream);
}

void EventTimer::mark_end(Timing& timing, Stream stream) { events_of(timing).end.record(stream); }

void EventTimer::read(std::span<Timing* const> timings) {
  const cuda::DeviceScope scope(context_.device);
  const std::lock_guard lock(mutex_);
  if (!reference_) reference_ = std::make_unique<Reference>();
  reference_->now.record(reference_->idle.view());
  const Wait wait = context_.wait({"reading the timings"});
  if (!wait.until([&] { return reference_->now.reached(); })) wait.time_out("the device does not respond");
  const auto now = Clock::now();
  const auto time_of = [&](const cuda::Event& event) {
    const std::chrono::duration<double, std::micro> age(reference_->now.microseconds_since(event));
    return now - std::chrono::duration_cast<Clock::duration>(age);
  };
  for (Timing* timing : timings) {
    timing->started = time_of(events_of(*timing).start);
    timing->done = time_of(events_of(*timing).end);
  }
}

}  // namespace gradsync::detail::nccl
