#pragma once

#include <nccl.h>

#include <cstddef>
#include <cstdint>

namespace gradsync::sim {

std::size_t width_of(ncclDataType_t type);

/// The arguments of one NCCL call that moves data.
struct Operation {
  enum class Kind : std::uint8_t { all_reduce, reduce_scatter, all_gather, broadcast, reduce, send, receive };

  Kind kind;
  const void* from;
  void* to;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op = ncclSum;
  /// The root, or the other end of a send or a receive.
  int peer = 0;

  [[nodiscard]] bool is_collective() const { return kind != Kind::send && kind != Kind::receive; }

  /// The size of the larger buffer, by which NCCL sorts a group and picks an algorithm.
  [[nodiscard]] std::size_t size_bytes(int world_size) const {
    const bool per_rank = kind == Kind::reduce_scatter || kind == Kind::all_gather;
    return count * width_of(type) * static_cast<std::size_t>(per_rank ? world_size : 1);
  }
};

}  // namespace gradsync::sim
