#include "comm/group/exchanges.hpp"

#include <map>

namespace gradsync::detail::op {
namespace {

/// Pairs each buffer but this rank's own with its rank. Each rank starts with its successor, so not all with the same.
std::vector<PeerBuffer> with_other_ranks(std::span<const Buffer> buffers, int self) {
  std::vector<PeerBuffer> messages;
  for (std::size_t distance = 1; distance < buffers.size(); ++distance) {
    const std::size_t peer = (static_cast<std::size_t>(self) + distance) % buffers.size();
    messages.push_back({buffers[peer], static_cast<int>(peer)});
  }
  return messages;
}

std::vector<PeerBuffer> emptied(std::vector<PeerBuffer> messages) {
  for (PeerBuffer& message : messages) message.buffer.count = 0;
  return messages;
}

Segment own_part(const Buffer& from, const Buffer& to) {
  return {from.data, to.data, from.data == to.data ? 0 : size_bytes(from)};
}

}  // namespace

Exchange allgatherv(const Buffer& input, std::span<const Buffer> outputs, int self) {
  Exchange exchange{.signature = Signature::of("allgatherv", Kind::overwriting, outputs),
                    .sends = with_other_ranks(outputs, self),
                    .recvs = with_other_ranks(outputs, self),
                    .own = own_part(input, outputs[static_cast<std::size_t>(self)])};
  for (PeerBuffer& message : exchange.sends) message.buffer = input;
  return exchange;
}

Exchange alltoallv(std::span<const Buffer> inputs, std::span<const Buffer> outputs, int self) {
  const auto own = static_cast<std::size_t>(self);
  return {Signature::of_unequal("alltoallv", Kind::collective, inputs[own].dtype), with_other_ranks(inputs, self),
          with_other_ranks(outputs, self), own_part(inputs[own], outputs[own])};
}

// The direction that carries no data has empty messages. Otherwise ranks that disagree on the root might all only send,
// and succeed.

Exchange gather(const Buffer& input, std::span<const Buffer> outputs, int root, int self) {
  const Signature signature = Signature::of_unequal("gather", Kind::collective, input.dtype, root);
  if (self != root) return {signature, {{input, root}}, emptied({{input, root}})};
  return {signature, emptied(with_other_ranks(outputs, self)), with_other_ranks(outputs, self),
          own_part(input, outputs[static_cast<std::size_t>(self)])};
}

Exchange scatter(std::span<const Buffer> inputs, const Buffer& output, int root, int self) {
  const Signature signature = Signature::of_unequal("scatter", Kind::overwriting, output.dtype, root);
  if (self != root) return {signature, emptied({{output, root}}), {{output, root}}};
  return {signature, with_other_ranks(inputs, self), emptied(with_other_ranks(inputs, self)),
          own_part(inputs[static_cast<std::size_t>(self)], output)};
}

Exchange send_recv(std::vector<PeerBuffer> sends, std::vector<PeerBuffer> recvs) {
  std::map<std::pair<int, bool>, Route> routes;
  for (const auto* messages : {&sends, &recvs}) {
    const bool outgoing = messages == &sends;
    for (const auto& [buffer, peer] : *messages)
      routes.try_emplace({peer, outgoing}, peer, outgoing, buffer.dtype).first->second.count += buffer.count;
  }
  Signature signature = Signature::of("send_recv", Kind::send_recv);
  for (const auto& [key, route] : routes) signature.routes.push_back(route);
  return {std::move(signature), std::move(sends), std::move(recvs)};
}

}  // namespace gradsync::detail::op
