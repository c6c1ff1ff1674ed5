// Models the data movement of one NCCL kernel. Like NCCL, it compares nothing between ranks, so mismatched collectives
// hang or corrupt data. A group's collectives run largest first, and then all its sends and receives progress together.
// Terms are added in ring order and rounded after each addition. NCCL's other algorithms, protocols and channels are
// not modelled.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tests/sim/fabric.hpp"
#include "tests/sim/operation.hpp"

namespace gradsync::sim {

/// Ends the process unless the buffers that `rank` uses in `operation` are in device or pinned memory.
void require_buffers(const Operation& operation, int rank, int world_size);

/// One kernel's work, as a sequence of phases. Each phase is a set of transfers followed by some arithmetic.
class Exchange {
 public:
  Exchange(Fabric& fabric, std::vector<Operation> operations);

  /// Moves as much data as it can without blocking, and returns whether the kernel has finished.
  bool advance();

 private:
  struct Send {
    int peer;
    std::span<const std::byte> bytes;
  };
  struct Receive {
    int peer;
    std::span<std::byte> bytes;
  };
  struct Phase {
    std::vector<Send> sends{};
    std::vector<Receive> receives{};
    std::function<void()> then{};
  };
  using Parts = std::vector<std::span<const std::byte>>;

  void add_collective(const Operation& operation);
  /// Reduces `parts[r]` of all ranks into rank r's `result`.
  void reduce_parts(const Parts& parts, std::byte* result, const Operation& operation);
  /// Allgathers each rank's `own` into the buffer at `to`, which `parts` divides among the ranks.
  void gather_parts(const Parts& parts, const std::byte* own, std::byte* to);

  Fabric& fabric_;
  std::deque<Phase> phases_;
  /// The buffers that receive the peers' terms, one for each reduction.
  std::vector<std::unique_ptr<std::byte[]>> terms_;  // NOLINT(modernize-avoid-c-arrays): left uninitialised
};

}  // namespace gradsync::sim
