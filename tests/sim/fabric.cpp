#include "tests/sim/fabric.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <string>

namespace gradsync::sim {
namespace {

constexpr std::size_t kRingBytes = std::size_t{256} << 10;

/// Subtracts without going below zero, because after an abort either counter of a ring may have overtaken the other.
std::size_t saturating_sub(std::size_t ahead, std::size_t behind) { return ahead > behind ? ahead - behind : 0; }

}  // namespace

struct Fabric::Ring {
  std::atomic<std::size_t> written;
  std::atomic<std::size_t> read;
  alignas(64) std::array<std::byte, kRingBytes> bytes;
};

std::uint64_t id_of_child(std::uint64_t parent_id, std::uint64_t split, int color) {
  return ((parent_id + split) * 0x9E3779B97F4A7C15U) + (static_cast<std::uint64_t>(color) << 20);
}

Fabric::Fabric(std::uint64_t id, int rank, int size)
    : id_(id),
      rank_(rank),
      size_(size),
      file_("simulated-nccl-" + std::to_string(id), size,
            static_cast<std::size_t>(size) * static_cast<std::size_t>(size) * sizeof(Ring)) {}

Fabric::Ring& Fabric::ring(int from, int to) const { return static_cast<Ring*>(file_.data())[(from * size_) + to]; }

std::size_t Fabric::send(int peer, std::span<const std::byte> bytes) {
  Ring& buffer = ring(rank_, peer);
  const std::size_t at = buffer.written % kRingBytes;
  const std::size_t room = waits_ ? saturating_sub(buffer.read + kRingBytes, buffer.written) : kRingBytes;
  const std::size_t moved = std::min({bytes.size(), kRingBytes - at, room});
  std::copy_n(bytes.begin(), moved, buffer.bytes.begin() + at);
  buffer.written += moved;
  return moved;
}

std::size_t Fabric::receive(int peer, std::span<std::byte> bytes) {
  Ring& buffer = ring(peer, rank_);
  const std::size_t at = buffer.read % kRingBytes;
  const std::size_t arrived = waits_ ? saturating_sub(buffer.written, buffer.read) : kRingBytes;
  const std::size_t moved = std::min({bytes.size(), kRingBytes - at, arrived});
  std::copy_n(buffer.bytes.begin() + at, moved, bytes.begin());
  buffer.read += moved;
  return moved;
}

}  // namespace gradsync::sim
