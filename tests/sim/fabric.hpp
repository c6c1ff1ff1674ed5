#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

namespace gradsync::sim {

/// The wires between the ranks of one communicator: a mapped file, so that ranks may be threads or processes. Nothing
/// here blocks, and a rank that is gone just falls silent, as it does on NVLink.
class Fabric {
 public:
  static constexpr int kMostRanks = 16;

  Fabric(std::uint64_t id, int rank, int size);
  ~Fabric();
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void join();
  [[nodiscard]] bool all_joined() const;
  void leave();
  [[nodiscard]] bool all_left() const;

  // Each pair of ranks has a stream of bytes each way. These return how many bytes they moved.
  std::size_t send(int peer, std::span<const std::byte> bytes);
  std::size_t receive(int peer, std::span<std::byte> bytes);

 private:
  struct Header;
  struct Ring;

  [[nodiscard]] Ring& ring(int from, int to) const;

  std::uint64_t id_;
  int rank_;
  int size_;
  std::filesystem::path path_;
  std::size_t size_bytes_;
  Header* header_ = nullptr;
};

}  // namespace gradsync::sim
