#pragma once

#include <optional>
#include <span>
#include <vector>

#include "comm/base/shards.hpp"
#include "comm/host/shard_relay.hpp"
#include "comm/host/shm/placement.hpp"

namespace gradsync::detail::host {

/// Reduce-scatter and allgather of shards, in host memory. Across hosts it leaves what it can to a `ShardRelay`. In the
/// rest, each rank gives its parts straight to their owners, which sum in rank order. If the buffers lie in shared
/// allocations, an owner reads the other ranks' memory directly. Otherwise the parts move in rounds: through the
/// shared-memory staging areas on one host, and as an all-to-all of messages across hosts.
class ShardExchange {
 public:
  /// `shm` is null if no host has two ranks. A round of messages carries up to `message_bytes` of each shard.
  ShardExchange(Transport& transport, ShmGroup* shm, SharedAllocations& allocations, std::size_t staging_bytes,
                std::size_t message_bytes, const Tuning& tuning);

  /// `outputs[i]` receives this rank's part of `buffers[i]`. Only the arithmetic of `scatter` is used.
  void reduce_scatter(std::span<const Buffer> buffers, const Partition& partition, std::span<const Buffer> outputs,
                      const op::Reduction& scatter, const Wait& wait);
  void allgather(std::span<const Buffer> buffers, const Partition& partition, DType dtype, const Wait& wait);
  /// Whether an allgather goes through relays, which takes fewer messages or bytes than sending to every rank.
  [[nodiscard]] bool has_relays() const { return relay_.has_value(); }

 private:
  /// Calls `visit(terms, output, offset)` for the pieces of up to `most` of this rank's elements from `begin` on.
  template <class Visit>
  void for_each_own(std::span<const Buffer> outputs, std::size_t begin, std::size_t most, Visit visit);
  void reduce_direct(const Reduction& params, std::span<const Buffer> outputs, const Wait& wait);
  void reduce_chunked(const Reduction& params, std::span<const Buffer> outputs, DType dtype, const Wait& wait);
  void gather_direct(const Wait& wait);
  void gather_chunked(DType dtype, const Wait& wait);

  /// These return where this rank writes slot `slot` of a round, and where it reads that slot of rank `from`.
  std::byte* send_slot(std::size_t slot);
  std::byte* recv_slot(std::size_t from, std::size_t slot);
  /// Makes a round's slots readable: by a barrier in shared memory, or else by the messages that `post(peer)` starts.
  template <class Post>
  void exchange(const Wait& wait, Post post);
  /// Waits until all ranks have read what this one has written. The next operation begins with a barrier, so the last
  /// round of a staging area needs none.
  void await_readers(const Wait& wait) {
    if (shm_ != nullptr) shm_->barrier(wait);
  }

  Transport& transport_;
  /// Null unless all ranks are on one host.
  ShmGroup* shm_;
  Placement placement_;
  std::size_t ranks_;
  std::size_t self_;
  std::size_t slot_bytes_;
  std::optional<ShardRelay> relay_;

  Shards shards_;
  std::vector<const void*> sources_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
};

}  // namespace gradsync::detail::host
