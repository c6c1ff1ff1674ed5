#pragma once

#include "comm/host/allreduce.hpp"
#include "comm/host/collectives.hpp"
#include "comm/host/device_bridge.hpp"
#include "comm/host/shard_exchange.hpp"

namespace gradsync::detail::host {

/// Lets the host algorithms work on device memory. Each round is copied into pinned memory, handled there, and copied
/// back. Copies to the device have finished only after the bridge's `flush`.
class DeviceStaging {
 public:
  /// The bridge's pinned memory has two halves, each with a block of `block_bytes` for every rank.
  DeviceStaging(const Context& context, std::unique_ptr<DeviceBridge> bridge, std::size_t block_bytes)
      : bridge_(std::move(bridge)),
        ranks_(static_cast<std::size_t>(context.size)),
        self_(static_cast<std::size_t>(context.rank)),
        block_bytes_(block_bytes) {
    for (int rank = 0; rank < context.size; ++rank) one_each_.owners.push_back(rank);
  }

  [[nodiscard]] DeviceBridge& bridge() const { return *bridge_; }

  void run(const op::Allreduce& allreduce, Allreduce& algorithm, const Wait& wait);
  void run(const op::ReduceScatter& scatter, ShardExchange& algorithm, const Wait& wait);
  void run(const op::AllgatherShards& gather, ShardExchange& algorithm, const Wait& wait);
  /// Copies what `round` reads into pinned memory, and returns the same round there.
  Round download(const Round& round, const Wait& wait);
  /// Copies the output blocks of `pinned`, which `download` returned, to those of `round` on the device.
  void upload(const Round& pinned, const Round& round);

  /// These two copy the elements [begin, begin + count) of `data` to and from pinned memory.
  void download(Concatenation& data, std::size_t begin, std::size_t count, std::byte* to);
  void upload(const std::byte* from, Concatenation& data, std::size_t begin, std::size_t count);
  /// Returns the sum of a few f64 that lie on the device.
  double add_up(const Buffer& terms, const Wait& wait);

 private:
  [[nodiscard]] std::size_t half_bytes() const { return ranks_ * block_bytes_; }
  /// Calls `visit(begin)` for each round of `shards_`, after it has set `round_` to a pinned buffer for each owner's
  /// elements from `begin` on.
  template <class Visit>
  void for_each_round_of_shards(DType dtype, Visit visit);

  std::unique_ptr<DeviceBridge> bridge_;
  std::size_t ranks_;
  std::size_t self_;
  std::size_t block_bytes_;
  Shards shards_;
  std::vector<Buffer> round_;
  std::vector<Buffer> round_outputs_;
  Partition one_each_ = Partition::whole();
};

}  // namespace gradsync::detail::host
