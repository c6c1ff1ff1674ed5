#pragma once

#include <nccl.h>

#include <cstddef>
#include <deque>
#include <functional>
#include <list>
#include <span>
#include <vector>

#include "tests/sim/fabric.hpp"

namespace gradsync::sim {

std::size_t width_of(ncclDataType_t type);

/// What one NCCL kernel does: phases of transfers, each followed by some arithmetic. Like NCCL it compares nothing
/// between ranks, so a mismatch hangs or corrupts. Sums go round a ring and are rounded at every hop.
class Exchange {
 public:
  Exchange(int rank, int size) : rank_(rank), size_(size) {}

  // Counts are as in the NCCL calls of these names.
  void all_reduce(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op);
  void reduce_scatter(const void* from, void* to, std::size_t count, ncclDataType_t type, ncclRedOp_t op);
  void all_gather(const void* from, void* to, std::size_t size_bytes);
  void broadcast(const void* from, void* to, std::size_t size_bytes, int root);
  // Sends and receives that follow each other make progress together.
  void send(const void* from, std::size_t size_bytes, int peer);
  void receive(void* to, std::size_t size_bytes, int peer);

  /// Moves what it can, and returns whether all is done.
  bool advance(Fabric& fabric);

 private:
  struct Phase {
    /// Both by peer.
    std::vector<std::deque<std::span<const std::byte>>> sends;
    std::vector<std::deque<std::span<std::byte>>> receives;
    std::function<void()> then{};
  };

  Phase& add_phase();
  /// Reduces `parts[r]` of all ranks into rank r's `result`.
  void reduce_parts(const std::vector<std::span<const std::byte>>& parts, std::byte* result, ncclDataType_t type,
                    ncclRedOp_t op);

  int rank_;
  int size_;
  std::deque<Phase> phases_;
  bool point_to_point_ = false;
  std::list<std::vector<std::byte>> scratch_;
};

}  // namespace gradsync::sim
