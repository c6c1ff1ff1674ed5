#include "comm/group/exchanges.hpp"

#include <set>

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

Exchange gather(const Buffer& input, std::span<const Buffer> outputs, int root, int self) {
  const Signature signature = Signature::of_unequal("gather", Kind::collective, input.dtype, root);
  if (self != root) return {.signature = signature, .sends = {{input, root}}};
  return {signature, {}, with_other_ranks(outputs, self), own_part(input, outputs[static_cast<std::size_t>(self)])};
}

Exchange scatter(std::span<const Buffer> inputs, const Buffer& output, int root, int self) {
  const Signature signature = Signature::of_unequal("scatter", Kind::overwriting, output.dtype, root);
  if (self != root) return {.signature = signature, .recvs = {{output, root}}};
  return {signature, with_other_ranks(inputs, self), {}, own_part(inputs[static_cast<std::size_t>(self)], output)};
}

Exchange send_recv(std::vector<PeerBuffer> sends, std::vector<PeerBuffer> recvs) {
  std::set<Route> routes;
  for (const PeerBuffer& message : sends) routes.insert({message.peer, true});
  for (const PeerBuffer& message : recvs) routes.insert({message.peer, false});
  Signature signature = Signature::of("send_recv", Kind::send_recv);
  signature.routes.assign(routes.begin(), routes.end());
  return {std::move(signature), std::move(sends), std::move(recvs)};
}

}  // namespace gradsync::detail::op
