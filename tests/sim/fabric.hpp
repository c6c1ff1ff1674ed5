// Models the links between the ranks of one communicator, as a ring buffer in shared memory for each direction of each
// pair. No call blocks. As on NVLink, a dead rank causes no error and only stops sending. Bandwidth, latency and
// topology are not modelled.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tests/sim/shared_file.hpp"

namespace gradsync::sim {

/// Returns the id of a communicator that is split from `parent_id`. Its ranks find their shared files by that id.
std::uint64_t id_of_child(std::uint64_t parent_id, std::uint64_t split, int color);

class Fabric {
 public:
  static constexpr int kMostRanks = 16;

  Fabric(std::uint64_t id, int rank, int size);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] SharedFile& file() { return file_; }

  /// Makes this rank treat every link as ready, as an aborted kernel does. From then on it overwrites data that its
  /// peers have not read, and receives whatever stale data the ring buffer holds.
  void stop_waiting() { waits_ = false; }

  // Each of these moves as many bytes as it can without blocking, and returns that number.
  std::size_t send(int peer, std::span<const std::byte> bytes);
  std::size_t receive(int peer, std::span<std::byte> bytes);

 private:
  struct Ring;

  [[nodiscard]] Ring& ring(int from, int to) const;

  std::uint64_t id_;
  int rank_;
  int size_;
  SharedFile file_;
  bool waits_ = true;
};

}  // namespace gradsync::sim
