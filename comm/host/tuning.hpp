#pragma once

#include <cstddef>
#include <string>

namespace gradsync::detail::host {

/// These chunk sizes must be equal on all ranks. Tests shrink them to reach every path with little data.
struct Tuning {
  /// The size of a rank's staging area in shared memory, small enough to stay in cache between a write and the reads.
  std::size_t staging_bytes = std::size_t{512} << 10;
  /// What one round of messages carries, enough to hide the latency of a network.
  std::size_t round_bytes = std::size_t{2} << 20;
  /// Ranks share memory only if the transport says that they can and this is equal too.
  std::string host_id{};
  /// Whether the group and all its splits are given up with the first failure, as in an elastic job. Its connections
  /// are then destroyed if that is the only way to stop a message, which otherwise keeps its memory from being freed.
  bool is_disposable = false;

  /// The most that a rank receives if an allreduce gathers all ranks' terms, which saves steps and costs bytes.
  [[nodiscard]] std::size_t small_bytes() const { return round_bytes / 64; }
};

}  // namespace gradsync::detail::host
