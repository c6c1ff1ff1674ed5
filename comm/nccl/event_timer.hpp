#pragma once

#include <mutex>

#include "comm/device/cuda/runtime.hpp"
#include "comm/device/timing.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail::nccl {

/// Times each operation by a pair of CUDA events. Events give only intervals, so to relate them to the host's clock it
/// records one more on an idle stream, and waits for that.
class EventTimer {
 public:
  /// `context` must outlive the timer, and the timer must outlive any reading of a `Timing` that it has marked.
  explicit EventTimer(const Context& context) : context_(context) {}

  void mark_start(Timing& timing, Stream stream) {
    if (!timing.events) {
      timing.events = std::make_shared<Events>();
      timing.read_events = [this](std::span<Timing* const> timings) { read(timings); };
    }
    events_of(timing).start.record(stream);
  }

  static void mark_end(Timing& timing, Stream stream) { events_of(timing).end.record(stream); }

 private:
  struct Events {
    cuda::Event start{cuda::Event::Timed::yes};
    cuda::Event end{cuda::Event::Timed::yes};
  };

  struct Reference {
    cuda::OwnedStream idle;
    cuda::Event now{cuda::Event::Timed::yes};
  };

  static Events& events_of(const Timing& timing) { return *static_cast<Events*>(timing.events.get()); }

  void read(std::span<Timing* const> timings) {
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

  const Context& context_;
  std::mutex mutex_;
  std::unique_ptr<Reference> reference_;
};

}  // namespace gradsync::detail::nccl
