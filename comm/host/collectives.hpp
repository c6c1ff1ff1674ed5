#pragma once

#include <cstddef>
#include <vector>

#include "comm/host/transport.hpp"

namespace gradsync::detail::mpi {

/// Equal stretches of memory, `stride_bytes` apart: none, one, or one for each rank.
struct Blocks {
  std::byte* first = nullptr;
  std::size_t number = 0;
  std::size_t stride_bytes = 0;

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

/// The operations other than allreduce and barrier, on host memory and by messages.
class Collectives {
 public:
  explicit Collectives(Transport& transport) : transport_(transport) {}

  /// What buffer number `index` of `operation` reads and writes on this rank, as one round however large.
  [[nodiscard]] Round whole(const Operation& operation, std::size_t index) const;

  void run(const Operation& operation, const Round& round, const Wait& wait);

 private:
  void broadcast(const Round& round, int root, const Wait& wait);
  /// Sends each other rank its block of `outgoing` (or the only one), and receives its block of `incoming`.
  void exchange(const Blocks& outgoing, const Blocks& incoming, std::size_t block_bytes, const Wait& wait);
  void reduce_scatter(const Round& round, const Arithmetic& arithmetic, const Wait& wait);

  Transport& transport_;
  std::vector<std::byte> incoming_;
  std::vector<const void*> sources_;
};

}  // namespace gradsync::detail::mpi
