#include "comm/device/current_stream.hpp"

#include <algorithm>

namespace gradsync {

detail::CurrentStreams& detail::current_streams() {
  thread_local CurrentStreams current;
  return current;
}

namespace {

Stream& slot_of(Device device) {
  detail::CurrentStreams& current = detail::current_streams();
  const auto found = std::ranges::find(current, device, &std::pair<Device, Stream>::first);
  return found != current.end() ? found->second : current.emplace_back(device, Stream()).second;
}

}  // namespace

Stream current_stream(Device device) { return slot_of(device); }

StreamGuard::StreamGuard(Device device, Stream stream)
    : device_(device), previous_(std::exchange(slot_of(device), stream)) {}

StreamGuard::~StreamGuard() { slot_of(device_) = previous_; }

}  // namespace gradsync
