#pragma once

#include <memory>

#include "comm/host/device_bridge.hpp"
#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// Returns the tag of a send or a receive, which is its type alone. A difference in count shows in a message's length.
inline std::uint64_t point_to_point_tag(DType dtype) { return 1 + static_cast<std::uint64_t>(dtype); }

/// Runs an `op::Exchange`. It starts all messages before it waits for any, so none depends on another.
class MessageExchange {
 public:
  /// A buffer is cut into messages of `round_bytes` and a last, shorter one, just as a plain send's is.
  MessageExchange(Transport& transport, std::size_t round_bytes) : transport_(transport), round_bytes_(round_bytes) {}

  /// `bridge` is null unless the buffers are on a device.
  void run(const op::Exchange& exchange, DeviceBridge* bridge, const Wait& wait);

 private:
  void run_on_device(const op::Exchange& exchange, DeviceBridge& bridge, const Wait& wait);
  void run_on_host(const op::Exchange& exchange, const Wait& wait);

  Transport& transport_;
  std::size_t round_bytes_;
  /// All of a device's buffers pass through this pinned memory at once. It only grows.
  std::shared_ptr<void> pinned_;
  std::size_t pinned_bytes_ = 0;
  op::Exchange staged_;
};

}  // namespace gradsync::detail::host
