#include "comm/rpc/marshaller.hpp"

#include "comm/base/buffer.hpp"
#include "comm/rpc/device_map.hpp"
#include "comm/rpc/disposal.hpp"

namespace gradsync::detail::remote {

void Marshaller::attach(std::unique_ptr<Tracker> tracker) {
  Tracker* none = nullptr;
  if (!tracker_.compare_exchange_strong(none, tracker.get())) reject("this agent has an autograd::Engine already");
  own_tracker_ = std::move(tracker);
}

void Marshaller::describe(Packet& packet, Message& message, const DeviceMap& map, ContextRef context) {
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

void Marshaller::stage(Packet& packet, std::vector<Tensor> tensors) {
  // With one thread, handlers need no locks, so the next one may write to a returned tensor that has another owner.
  const bool next_may_write = packet.envelope.kind == Envelope::Kind::reply && settings_.threads == 1;
  for (Tensor& tensor : tensors) {
    const bool may_change = !has_owner(tensor) || (next_may_write && tensor.owner.use_count() > 1);
    if (has_owner(tensor)) tensor.owner = Disposal::foreign(std::move(tensor.owner));
    devices_.of(tensor.buffer.device).stage(tensor, may_change, packet);
  }
}

Delivery Marshaller::unpack(Packet& packet) {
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

Message Marshaller::accept(Delivery delivery, const Route& route) {
  if (delivery.fault) delivery.fault->raise();
  for (std::size_t index = 0; Tensor & tensor : delivery.message.tensors) {
    devices_.to_current_stream(tensor);
    const std::uint64_t send_id = delivery.send_ids[index++];
    if (send_id != kNoGradient && tracker() != nullptr) tensor.edge = tracker()->record_receive(route, send_id, tensor);
  }
  return std::move(delivery.message);
}

}  // namespace gradsync::detail::remote
