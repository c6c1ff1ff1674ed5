#pragma once

#include <memory>

#include "comm/host/device_bridge.hpp"
#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// Returns the tag of a send or a receive, which is its type alone. A difference in count shows in a message's length.
inline std::uint64_t point_to_point_tag(DType dtype) { return 1 + static_cast<std::uint64_t>(dtype); }

/// Runs an `op::Exchange`. A buffer is cut into *rounds*: messages of `round_bytes` and a last, shorter one, just as a
/// plain send's is.
///
/// All messages start before any is waited for, so none depends on another. Only a collective on a device goes round by
/// round, which bounds its pinned memory. That is safe because all ranks take part in each round.
class MessageExchange {
 public:
  MessageExchange(Transport& transport, std::size_t round_bytes) : transport_(transport), round_bytes_(round_bytes) {}

  /// `bridge` is null unless the buffers are on a device.
  void run(const op::Exchange& exchange, DeviceBridge* bridge, const Wait& wait);

 private:
  /// Lists the messages of the rounds [first, first + count), and returns whether there are any.
  bool list_rounds(const op::Exchange& exchange, std::size_t first, std::size_t count);
  /// These two move the listed messages.
  void transfer(bool collective, const Wait& wait);
  void transfer_through(DeviceBridge& bridge, bool collective, const Wait& wait);

  Transport& transport_;
  std::size_t round_bytes_;
  /// It only grows.
  std::shared_ptr<void> pinned_;
  std::size_t pinned_bytes_ = 0;
  // These are kept between calls, so that a steady step allocates nothing.
  std::vector<PeerBuffer> sends_;
  std::vector<PeerBuffer> recvs_;
  std::vector<PeerBuffer> device_recvs_;
};

}  // namespace gradsync::detail::host
