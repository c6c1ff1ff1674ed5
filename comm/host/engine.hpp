#pragma once

#include <memory>

#include "comm/group/backend.hpp"
#include "comm/host/allreduce.hpp"
#include "comm/host/collectives.hpp"
#include "comm/host/device_bridge.hpp"
#include "comm/host/shard_exchange.hpp"
#include "comm/host/shm/team_collectives.hpp"

namespace gradsync::detail::mpi {

/// Carries out operations one at a time, blocking. One thread may use it at a time.
class Engine {
 public:
  /// Collective.
  Engine(Context context, std::unique_ptr<Transport> transport, std::shared_ptr<SharedAllocations> allocations,
         const Tuning& tuning);

  void execute(const Operation& operation, const Signature& signature, const Wait& wait);

  /// Collective. Host memory, shared between the ranks where that is possible and helps.
  std::shared_ptr<void> allocate(std::size_t size_bytes, const Wait& wait);
  /// Collective.
  std::unique_ptr<Transport> split(int color, int key, const Wait& wait);

  /// After a failure: stops what can be stopped, and marks memory as at risk if something cannot.
  void abandon() noexcept;

  // Safe on any thread.
  [[nodiscard]] bool one_host() const { return transport_->hosts().members.size() == 1; }
  /// Whether `operation` needs neither MPI nor CUDA, and so keeps its deadline whatever happens.
  [[nodiscard]] bool calls_no_vendor(const Operation& operation) const;
  /// Null if the group works on host memory only.
  [[nodiscard]] DeviceBridge* bridge() const { return bridge_.get(); }

 private:
  /// With its position in the order, so that a collective which one rank finished alone never pairs with a later one.
  void begin_collective(const Signature& signature);
  void compare(const Signature& signature, const Wait& wait);
  void barrier(const Wait& wait);
  void copy_segments(const Operation& operation, std::span<const Segment> segments);
  void run(const Operation& operation, const Wait& wait);
  void norm(const Operation& operation, const Wait& wait);
  void digest(const Operation& operation, const Wait& wait);
  void broadcast_coalesced(const Operation& operation, const Wait& wait);
  void run_round(const Operation& operation, const Round& round, const Wait& wait);
  void run_in_rounds(const Operation& operation, const Wait& wait);

  // For device memory, in engine_device.cpp. Copies to the device have finished only after the bridge's `flush`.
  void download(Concatenation& data, std::size_t begin, std::size_t count, std::byte* to);
  void upload(const std::byte* from, Concatenation& data, std::size_t begin, std::size_t count);
  void allreduce_on_device(const Operation& operation, const Wait& wait);
  void shards_on_device(const Operation& operation, const Wait& wait);
  void run_through_pinned(const Operation& operation, const Round& round, const Wait& wait);
  /// Returns a copy of a kernel's few results.
  std::vector<std::byte>& fetch(const Buffer& results, const Wait& wait);

  Context context_;
  Tuning tuning_;
  /// The most that a round carries of each block, when there is a block for every rank.
  std::size_t block_bytes_;
  /// Pinned memory has two halves of this size, for what is read and what is written.
  std::size_t half_bytes_;
  std::unique_ptr<Transport> transport_;
  std::shared_ptr<SharedAllocations> allocations_;
  std::shared_ptr<HostTeam> team_;
  std::unique_ptr<DeviceBridge> bridge_;
  Allreduce allreduce_;
  ShardExchange shard_exchange_;
  Collectives collectives_;
  /// If one team has all ranks.
  std::optional<TeamCollectives> team_collectives_;
  Shards shards_;
  std::vector<Buffer> buffers_;
  std::vector<std::byte> scratch_;
  std::uint64_t sequence_ = 0;
};

}  // namespace gradsync::detail::mpi
