#pragma once

#include <atomic>
#include <optional>

#include "comm/base/buffer.hpp"
#include "comm/rpc/device_context.hpp"
#include "comm/rpc/device_map.hpp"
#include "comm/rpc/disposal.hpp"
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
  void attach(std::unique_ptr<Tracker> tracker) {
    Tracker* none = nullptr;
    if (!tracker_.compare_exchange_strong(none, tracker.get())) reject("this agent has an autograd::Engine already");
    own_tracker_ = std::move(tracker);
  }

  /// Returns null if the agent has no `autograd::Engine`.
  [[nodiscard]] Tracker* tracker() const { return tracker_; }

  /// Validates `message` and moves its bytes and tensor metadata into the envelope. `map` gives the peer's devices.
  void describe(Packet& packet, Message& message, const DeviceMap& map, ContextRef context) {
    Envelope& envelope = packet.envelope;
    envelope.bytes = std::move(message.bytes);
    for (Tensor& tensor : message.tensors) {
      const Buffer& buffer = tensor.buffer;
      const std::optional<Device> device = destination(map, buffer.device);
      if (!device) {
        reject("tensor {} of the {} {} is on {}, which the caller's device map leaves out", envelope.tensors.size(),
               envelope.kind == Envelope::Kind::request ? "request for" : "reply to", settings_.name(packet.peer),
               detail::describe(buffer.device));
      }
      envelope.tensors.push_back({buffer.count, buffer.dtype, *device, std::move(tensor.shape)});
    }
    validate(envelope);
    for (std::size_t index = 0; Tensor & tensor : message.tensors) {
      devices_.check_tensor(fmt::format("tensor {}", index), tensor);
      if (tensor.edge.node) {
        envelope.tensors[index].send_id = tracker() == nullptr ? kUntracked : tracker()->record_send(context, tensor);
      }
      ++index;
    }
  }

  /// Adds the tensors' elements to the packet as payloads. Throws if there is no memory for a copy.
  void stage(Packet& packet, std::vector<Tensor> tensors) {
    // With one thread, handlers need no locks, so the next one may write to a returned tensor that has another owner.
    const bool next_may_write = packet.envelope.kind == Envelope::Kind::reply && settings_.threads == 1;
    for (Tensor& tensor : tensors) {
      const bool may_change = !has_owner(tensor) || (next_may_write && tensor.owner.use_count() > 1);
      if (has_owner(tensor)) tensor.owner = Disposal::foreign(std::move(tensor.owner));
      devices_.of(tensor.buffer.device).stage(tensor, may_change, packet);
    }
  }

  Delivery unpack(Packet& packet) {
    const std::vector<Payload> payloads = std::exchange(packet.payloads, {});
    try {
      if (packet.discarded) std::rethrow_exception(packet.discarded);
      Delivery delivery{{std::move(packet.envelope.bytes)}};
      for (std::size_t index = 0; const TensorInfo& tensor : packet.envelope.tensors) {
        delivery.message.tensors.push_back(devices_.of(tensor.device).unstage(tensor, payloads[index++]));
        delivery.send_ids.push_back(tensor.send_id);
      }
      return delivery;
    } catch (const std::exception& error) {
      return {.fault = Fault{fmt::format("{} could not receive a message from {}: {}", settings_.name(settings_.rank),
                                         settings_.name(packet.peer), error.what()),
                             settings_.rank}};
    }
  }

  /// Throws the delivery's fault, or returns its message, whose tensors get edges and move to the current streams.
  Message accept(Delivery delivery, const Route& route) {
    if (delivery.fault) delivery.fault->raise();
    for (std::size_t index = 0; Tensor & tensor : delivery.message.tensors) {
      devices_.to_current_stream(tensor);
      const std::uint64_t send_id = delivery.send_ids[index++];
      if (send_id != kNoGradient && tracker() != nullptr)
        tensor.edge = tracker()->record_receive(route, send_id, tensor);
    }
    return std::move(delivery.message);
  }

 private:
  const Settings& settings_;
  DeviceContexts& devices_;
  std::unique_ptr<Tracker> own_tracker_;
  std::atomic<Tracker*> tracker_ = nullptr;
};

}  // namespace gradsync::detail::remote
