#include "comm/host/message_exchange.hpp"

#include <bit>

#include "comm/device/host/memory.hpp"

namespace gradsync::detail::host {

void MessageExchange::run(const op::Exchange& exchange, DeviceBridge* bridge, const Wait& wait) {
  if (bridge != nullptr) return run_on_device(exchange, *bridge, wait);
  run_on_host(exchange, wait);
  copy_segments({&exchange.own, 1}, DType::u8);
}

void MessageExchange::run_on_host(const op::Exchange& exchange, const Wait& wait) {
  const auto start = [&](const PeerBuffer& message, bool sends) {
    if (!is_collective(exchange.signature.kind)) transport_.set_tag(point_to_point_tag(message.buffer.dtype));
    const Buffer bytes = as_bytes(message.buffer);
    for (std::size_t begin = 0; begin <= bytes.count; begin += round_bytes_) {
      const Buffer part = part_of(bytes, begin, std::min(round_bytes_, bytes.count - begin));
      sends ? transport_.send(part.data, part.count, message.peer)
            : transport_.recv(part.data, part.count, message.peer);
    }
  };
  for (const PeerBuffer& message : exchange.sends) start(message, true);
  for (const PeerBuffer& message : exchange.recvs) start(message, false);
  transport_.complete(wait);
}

void MessageExchange::run_on_device(const op::Exchange& exchange, DeviceBridge& bridge, const Wait& wait) {
  std::size_t needed_bytes = 0;
  for (const auto* messages : {&exchange.sends, &exchange.recvs}) {
    for (const PeerBuffer& message : *messages) needed_bytes += size_bytes(message.buffer);
  }
  if (needed_bytes > pinned_bytes_) {
    pinned_ = bridge.allocate(std::bit_ceil(needed_bytes), Memory::mapped);
    pinned_bytes_ = std::bit_ceil(needed_bytes);
  }
  staged_ = exchange;
  auto* next = static_cast<std::byte*>(pinned_.get());
  for (PeerBuffer& message : staged_.sends) {
    bridge.copy(next, message.buffer.data, size_bytes(message.buffer));
    message.buffer.data = std::exchange(next, next + size_bytes(message.buffer));
  }
  for (PeerBuffer& message : staged_.recvs)
    message.buffer.data = std::exchange(next, next + size_bytes(message.buffer));
  bridge.flush(wait);
  run_on_host(staged_, wait);
  for (std::size_t i = 0; i < exchange.recvs.size(); ++i) {
    const Buffer& received = staged_.recvs[i].buffer;
    bridge.copy(exchange.recvs[i].buffer.data, received.data, size_bytes(received));
  }
  bridge.copy(exchange.own.to, exchange.own.from, exchange.own.count);
}

}  // namespace gradsync::detail::host
