#pragma once

#include <cstddef>

#include "comm/base/buffer.hpp"
#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// Equal stretches of memory, `stride_bytes` apart: none, one, or one for each rank.
struct Blocks {
  std::byte* first = nullptr;
  std::size_t number = 0;
  std::size_t stride_bytes = 0;

  static Blocks of(const Buffer& buffer, std::size_t number) {
    return {bytes_of(buffer), number, size_bytes(buffer) / number};
  }
  [[nodiscard]] std::byte* at(std::size_t index) const { return first + (index * stride_bytes); }
  /// That rank's block, or the only one.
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

// These run one round by messages. comm/host/shm/shm_collectives.hpp does the same through shared memory.

/// The root reads one block, and the other ranks write one.
void broadcast_by_messages(Transport& transport, const Round& round, int root, const Wait& wait);
/// Sends each rank its block of `read`, or the only one, and receives each rank's into `written`. That is an
/// all-to-all, or an allgather.
void exchange_by_messages(Transport& transport, const Round& round, const Wait& wait);

}  // namespace gradsync::detail::host
