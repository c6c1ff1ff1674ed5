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

/// It is a misuse for the device not to reach the buffers that `rank` uses in `operation`.
void require_buffers(const Operation& operation, int rank, int world_size);

/// What one NCCL kernel does: phases of transfers, each followed by some arithmetic. Like NCCL it compares nothing
/// between ranks, so a mismatch hangs or corrupts. The collectives run largest first, and then all sends and receives
/// make progress together. Sums go round a ring and are rounded at every hop.
class Exchange {
 public:
  Exchange(Fabric& fabric, std::vector<Operation> operations);

  /// Moves what it can, and returns whether all is done.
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
  /// Copies each rank's `own` to where `parts` has that rank's part, which is at `to` and onwards.
  void gather_parts(const Parts& parts, const std::byte* own, std::byte* to);

  Fabric& fabric_;
  std::deque<Phase> phases_;
  /// Where the terms of each reduction arrive.
  std::vector<std::unique_ptr<std::byte[]>> terms_;  // NOLINT(modernize-avoid-c-arrays): left uninitialised
};

}  // namespace gradsync::sim
