#pragma once

#include <cstddef>
#include <cstring>

#include "comm/base/buffer.hpp"
#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// Equally sized blocks of memory, `stride_bytes` apart. There may be none, one, or one for each rank.
struct Blocks {
  std::byte* first = nullptr;
  std::size_t number = 0;
  std::size_t stride_bytes = 0;

  static Blocks of(const Buffer& buffer, std::size_t number) {
    return {bytes_of(buffer), number, size_bytes(buffer) / number};
  }
  [[nodiscard]] std::byte* at(std::size_t index) const { return first + (index * stride_bytes); }
  /// Returns the block for `rank`, or the only block if there is just one.
  [[nodiscard]] std::byte* for_rank(std::size_t rank) const { return at(number == 1 ? 0 : rank); }
};

/// The part of an operation that one round of messages carries: `count` elements of each block.
struct Round {
  Blocks read;
  Blocks written;
  std::size_t count = 0;
  DType dtype = DType::u8;

  [[nodiscard]] std::size_t block_bytes() const { return count * size_of(dtype); }
};

// These run one round by messages. `ShmCollectives` does the same through shared memory.

/// Broadcasts along a binomial tree: counted from the root, rank r receives from r with its lowest set bit cleared.
inline void broadcast_by_messages(Transport& transport, const Round& round, int root, const Wait& wait) {
  const int size = transport.size();
  const int self = (transport.rank() - root + size) % size;
  std::byte* data = self == 0 ? round.read.first : round.written.first;
  int bit = 1;
  while (bit < size && (self & bit) == 0) bit *= 2;
  if (self != 0) {
    transport.recv(data, round.block_bytes(), (self - bit + root) % size);
    transport.complete(wait);
  }
  for (bit /= 2; bit > 0; bit /= 2) {
    if (self + bit < size) transport.send(data, round.block_bytes(), (self + bit + root) % size);
  }
  transport.complete(wait);
}

/// Sends each rank its block of `read`, or the only one, and receives each rank's into `written`. That is an
/// all-to-all, or an allgather.
inline void exchange_by_messages(Transport& transport, const Round& round, const Wait& wait) {
  for (int distance = 1; distance < transport.size(); ++distance) {
    const int peer = (transport.rank() + distance) % transport.size();
    const auto index = static_cast<std::size_t>(peer);
    transport.send(round.read.for_rank(index), round.block_bytes(), peer);
    transport.recv(round.written.at(index), round.block_bytes(), peer);
  }
  transport.complete(wait);
  const auto self = static_cast<std::size_t>(transport.rank());
  if (round.count > 0) std::memmove(round.written.at(self), round.read.for_rank(self), round.block_bytes());
}

}  // namespace gradsync::detail::host
