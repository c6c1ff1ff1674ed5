#include "comm/device/stopwatch.hpp"

#include <list>

#include "comm/base/deadline.hpp"
#if GRADSYNC_HAS_CUDA
#include "comm/device/cuda/runtime.hpp"
#endif

namespace gradsync::detail {
namespace {

struct HostLap {
  Clock::time_point time{};

  void record(Device /*device*/, Stream /*stream*/) { time = Clock::now(); }
  static bool reached() { return true; }
  [[nodiscard]] double since(const HostLap& other) const {
    return std::chrono::duration<double, std::micro>(time - other.time).count();
  }
};

#if GRADSYNC_HAS_CUDA
struct DeviceLap {
  std::unique_ptr<cuda::Event> event;

  void record(Device device, Stream stream) {
    const cuda::DeviceScope scope(device);
    if (!event) event = std::make_unique<cuda::Event>(cuda::Event::Timed::yes);
    event->record(stream);
  }
  [[nodiscard]] bool reached() const { return event->reached(); }
  [[nodiscard]] double since(const DeviceLap& other) const { return event->microseconds_since(*other.event); }
};
#endif

// Each lap is measured from the one before, because CUDA's elapsed times are floats and lose precision when long.
template <class Lap>
class Laps final : public Stopwatch {
 public:
  explicit Laps(Device device) : device_(device) {}

  void lap(Stream stream) override {
    if (spare_.empty()) spare_.emplace_back();
    spare_.front().record(device_, stream);
    pending_.splice(pending_.end(), spare_, spare_.begin());
  }

  std::optional<double> take() override {
    if (pending_.empty() || !pending_.front().reached()) return std::nullopt;
    if (!taken_.empty()) now_us_ += pending_.front().since(taken_.front());
    spare_.splice(spare_.end(), taken_);
    taken_.splice(taken_.end(), pending_, pending_.begin());
    return now_us_;
  }

  void reset() override {
    spare_.splice(spare_.end(), pending_);
    spare_.splice(spare_.end(), taken_);
  }

 private:
  Device device_;
  std::list<Lap> pending_;
  /// Holds the lap that was taken last, from which the next one is measured.
  std::list<Lap> taken_;
  std::list<Lap> spare_;
  double now_us_ = 0;
};

}  // namespace

std::unique_ptr<Stopwatch> Stopwatch::on(Device device) {
#if GRADSYNC_HAS_CUDA
  if (!device.is_host()) return std::make_unique<Laps<DeviceLap>>(device);
#endif
  return std::make_unique<Laps<HostLap>>(device);
}

}  // namespace gradsync::detail
