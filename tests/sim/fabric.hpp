#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "tests/sim/shared_file.hpp"

namespace gradsync::sim {

/// The number that the ranks of a communicator find their shared files by.
std::uint64_t id_of_child(std::uint64_t parent_id, std::uint64_t split, int color);

/// The wires between the ranks of one communicator. Nothing here blocks, and a rank that is gone just falls silent, as
/// it does on NVLink.
class Fabric {
 public:
  static constexpr int kMostRanks = 16;

  Fabric(std::uint64_t id, int rank, int size);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] SharedFile& file() { return file_; }

  /// From now on this rank takes every wire to be ready, as an aborted kernel does. It sends over what its peers have
  /// not read, and receives whatever the wire last held.
  void stop_waiting() { waits_ = false; }

  // Each pair of ranks has a stream of bytes each way. These return how many bytes they moved.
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
