#pragma once

#include <atomic>
#include <optional>

#include "comm/rpc/device_context.hpp"
#include "comm/rpc/settings.hpp"
#include "comm/rpc/tracker.hpp"

namespace gradsync::detail::remote {

/// A received message. Its tensors are still on the device contexts' own streams, and have no autograd edges yet.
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

  /// Installs the autograd engine's tracker, and rejects a second one.
  void attach(std::unique_ptr<Tracker> tracker);
  /// Returns null if the agent has no `autograd::Engine`.
  [[nodiscard]] Tracker* tracker() const { return tracker_; }

  /// Validates `message` and moves its bytes and tensor metadata into the envelope. `map` gives the peer's devices.
  void describe(Packet& packet, Message& message, const DeviceMap& map, ContextRef context);
  /// Adds the tensors' elements to the packet as payloads. Throws if there is no memory for a copy.
  void stage(Packet& packet, std::vector<Tensor> tensors);

  Delivery unpack(Packet& packet);
  /// Throws the delivery's fault, or returns its message, whose tensors get edges and move to the current streams.
  Message accept(Delivery delivery, const Route& route);

 private:
  const Settings& settings_;
  DeviceContexts& devices_;
  std::unique_ptr<Tracker> own_tracker_;
  std::atomic<Tracker*> tracker_ = nullptr;
};

}  // namespace gradsync::detail::remote
