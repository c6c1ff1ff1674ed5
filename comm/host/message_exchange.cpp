#include "comm/host/message_exchange.hpp"

#include <bit>

#include "comm/device/host/memory.hpp"

namespace gradsync::detail::host {

void MessageExchange::run(const op::Exchange& exchange, DeviceBridge* bridge, const Wait& wait) {
  constexpr std::size_t kAllRounds = std::size_t{1} << 48;
  const bool collective = is_collective(exchange.signature.kind);
  const std::size_t together = collective && bridge != nullptr ? 1 : kAllRounds;
  for (std::size_t first = 0; list_rounds(exchange, first, together); first += together) {
    bridge != nullptr ? transfer_through(*bridge, collective, wait) : transfer(collective, wait);
  }
  const Segment& own = exchange.own;
  bridge != nullptr ? bridge->copy(own.to, own.from, own.count) : copy_segments({&own, 1}, DType::u8);
}

bool MessageExchange::list_rounds(const op::Exchange& exchange, std::size_t first, std::size_t count) {
  const auto cut = [&](const std::vector<PeerBuffer>& whole, std::vector<PeerBuffer>& messages) {
    messages.clear();
    for (const auto& [buffer, peer] : whole) {
      const std::size_t most = round_bytes_ / size_of(buffer.dtype);
      for (std::size_t round = first; round < first + count && round <= buffer.count / most; ++round) {
        messages.push_back({part_of(buffer, round * most, std::min(most, buffer.count - (round * most))), peer});
      }
    }
  };
  cut(exchange.sends, sends_);
  cut(exchange.recvs, recvs_);
  return !sends_.empty() || !recvs_.empty();
}

void MessageExchange::transfer(bool collective, const Wait& wait) {
  for (const auto* messages : {&sends_, &recvs_}) {
    for (const auto& [buffer, peer] : *messages) {
      if (!collective) transport_.set_tag(point_to_point_tag(buffer.dtype));
      messages == &sends_ ? transport_.send(buffer.data, size_bytes(buffer), peer)
                          : transport_.recv(buffer.data, size_bytes(buffer), peer);
    }
  }
  transport_.complete(wait);
}

void MessageExchange::transfer_through(DeviceBridge& bridge, bool collective, const Wait& wait) {
  // The last round may still be on its way from the pinned memory to the device.
  bridge.flush(wait);
  std::size_t needed_bytes = 0;
  for (const auto* messages : {&sends_, &recvs_}) {
    for (const PeerBuffer& message : *messages) needed_bytes += size_bytes(message.buffer);
  }
  if (needed_bytes > pinned_bytes_) {
    pinned_ = bridge.allocate(std::bit_ceil(needed_bytes), Memory::mapped);
    pinned_bytes_ = std::bit_ceil(needed_bytes);
  }
  auto* next = static_cast<std::byte*>(pinned_.get());
  for (auto& [buffer, peer] : sends_) {
    bridge.copy(next, buffer.data, size_bytes(buffer));
    buffer.data = std::exchange(next, next + size_bytes(buffer));
  }
  device_recvs_ = recvs_;
  for (auto& [buffer, peer] : recvs_) buffer.data = std::exchange(next, next + size_bytes(buffer));
  bridge.flush(wait);
  transfer(collective, wait);
  for (std::size_t i = 0; i < recvs_.size(); ++i)
    bridge.copy(device_recvs_[i].buffer.data, recvs_[i].buffer.data, size_bytes(recvs_[i].buffer));
}

}  // namespace gradsync::detail::host
