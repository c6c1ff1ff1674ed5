#pragma once

#include <span>
#include <vector>

#include "comm/base/shards.hpp"
#include "comm/host/pieces.hpp"
#include "comm/host/shm/placement.hpp"

namespace gradsync::detail::mpi {

/// `reduce_shards` and `gather_shards` of host memory. An owner always sums in rank order. In shared allocations it
/// reads the others' memory directly. Otherwise shards are posted in rounds: through the stages on one host, and as
/// messages across hosts.
class ShardExchange {
 public:
  /// `team` is null unless it has all ranks. A message carries up to `message_bytes`.
  ShardExchange(Transport& transport, HostTeam* team, SharedAllocations& allocations, std::size_t stage_bytes,
                std::size_t message_bytes);

  void run(std::span<const Buffer> buffers, const Operation& operation, const Wait& wait);

 private:
  void reduce_direct(const host::Reduction& recipe, const Wait& wait);
  void gather_direct(const Wait& wait);
  void reduce_posted(const host::Reduction& recipe, DType dtype, const Wait& wait);
  void gather_posted(DType dtype, const Wait& wait);

  /// Where to write slot `slot` of a round, and where to read that slot of rank `from`.
  std::byte* outbox(std::size_t slot);
  std::byte* inbox(std::size_t from, std::size_t slot);
  /// Ends the writing of a round. `post(peer)` starts the messages to and from a peer, if there are to be any.
  template <class Post>
  void deliver(const Wait& wait, Post post);
  /// Ends its reading.
  void release(const Wait& wait);

  Transport& transport_;
  HostTeam* team_;
  Placement placement_;
  std::size_t ranks_;
  std::size_t self_;
  std::size_t slot_bytes_;

  Shards shards_;
  std::vector<const void*> sources_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
};

}  // namespace gradsync::detail::mpi
