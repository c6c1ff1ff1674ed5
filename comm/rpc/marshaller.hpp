#pragma once

#include <atomic>
#include <optional>

#include "comm/rpc/device_context.hpp"
#include "comm/rpc/settings.hpp"
#include "comm/rpc/tracker.hpp"

namespace gradsync::detail::remote {

/// A message that has arrived. Its tensors are still on the device contexts' own streams, and have no edges.
struct Delivery {
  Message message{};
  std::vector<std::uint64_t> send_ids{};
  /// Set in place of the message if the call has failed.
  std::optional<Fault> fault{};
};

/// Turns messages into packets, and packets into messages. Thread-safe.
class Marshaller {
 public:
  Marshaller(const Settings& settings, DeviceContexts& devices) : settings_(settings), devices_(devices) {}

  /// Rejects a second tracker.
  void attach(std::unique_ptr<Tracker> tracker);
  /// Null without distributed autograd.
  [[nodiscard]] Tracker* tracker() const { return tracker_; }

  /// Checks `message`, moves its bytes into the envelope and describes its tensors there. `map` leads to the peer.
  void describe(Packet& packet, Message& message, const DeviceMap& map, ContextRef context);
  /// Gives the packet the elements of the tensors that it describes. Throws if there is no memory for a copy.
  void stage(Packet& packet, std::vector<Tensor> tensors);

  Delivery unpack(Packet& packet);
  /// Makes a delivery's tensors the user's: ready on the current streams, and with their edges. Throws its fault.
  Message accept(Delivery delivery, const Route& route);

 private:
  const Settings& settings_;
  DeviceContexts& devices_;
  std::unique_ptr<Tracker> own_tracker_;
  std::atomic<Tracker*> tracker_ = nullptr;
};

}  // namespace gradsync::detail::remote
