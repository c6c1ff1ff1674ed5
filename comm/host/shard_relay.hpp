#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/base/shards.hpp"
#include "comm/host/recursive_exchange.hpp"
#include "comm/host/shm/shm_group.hpp"

namespace gradsync::detail::host {

/// Reduce-scatter and allgather of shards across hosts, in which ranks pass on each other's data. A shard then crosses
/// the network once for each host, and a rank has few peers.
///
/// The first ranks of each host, as many as the smallest host has, are its *relays*. With k of them, relay i serves the
/// local ranks i, i + k and so on of every host, and talks only to the other hosts' relays i. In a round of a
/// reduce-scatter, each rank puts its terms into its staging area. A relay sums its host's terms for the ranks that it
/// serves, and reduce-scatters those sums across the hosts. Each rank then reads its result from its relay's staging
/// area. In an allgather a rank writes its shard there, the relays gather across the hosts, and all ranks read from all
/// relays. Where no host has two ranks, each is its own relay and only the messages remain.
class ShardRelay {
 public:
  /// `shm` is null if no host has two ranks. A round carries up to `slot_bytes` of each shard, so a staging area must
  /// have that much for every rank.
  ShardRelay(Transport& transport, ShmGroup* shm, std::size_t slot_bytes, const Tuning& tuning);

  /// `outputs` together receive this rank's shard. Returns false, having done nothing, if an all-to-all is needed.
  bool try_reduce_scatter(Shards& shards, std::span<const Buffer> outputs, const op::Reduction& scatter,
                          const Wait& wait);
  void allgather(Shards& shards, DType dtype, const Wait& wait);

 private:
  /// One round: up to `most` elements of each shard from `begin` on, which travel as `wire`.
  struct Chunk {
    Shards& shards;
    DType wire;
    std::size_t begin;
    std::size_t most;
    const Wait& wait;
  };
  /// One rank's part of a chunk. The pieces of the ranks that a relay serves follow each other, host by host.
  struct Piece {
    std::size_t rank;
    std::size_t host;
    std::size_t offset_bytes;
    std::size_t count;
  };

  template <class Visit>
  void for_each_chunk(Shards& shards, DType wire, const Wait& wait, Visit visit);
  template <class Visit>
  void for_each_piece(const Chunk& chunk, std::size_t relay, Visit visit) const;
  /// Fills `counts_` for the relay that serves this rank, makes room in `packed_`, and returns this rank's piece.
  Piece lay_out(const Chunk& chunk);
  void reduce_chunk(const Chunk& chunk, const Reduction& params, bool narrowed, Concatenation& outputs);
  void gather_chunk(const Chunk& chunk);
  /// Allreduces all shards, which are small, in rank order and keeps this rank's.
  void reduce_in_order(Shards& shards, std::size_t total, const Reduction& params, Concatenation& outputs,
                       const Wait& wait);

  /// Returns the part of `local_rank`'s staging area that holds the pieces for `relay`.
  std::byte* area(std::size_t local_rank, std::size_t relay) {
    return shm_ != nullptr ? shm_->staging_area(local_rank) + area_offsets_[relay] : packed_.data();
  }
  void barrier(const Wait& wait) {
    if (shm_ != nullptr) shm_->barrier(wait);
  }

  Transport& transport_;
  ShmGroup* shm_;
  std::size_t ranks_;
  std::size_t self_;
  std::size_t local_rank_;
  std::size_t relays_;
  std::size_t slot_bytes_;
  std::vector<std::size_t> area_offsets_;
  RecursiveExchange all_ranks_;
  RecursiveExchange across_hosts_;

  // Kept between calls, so that a steady step allocates nothing.
  /// How many elements of the chunk this rank's relay has for each host.
  std::vector<std::size_t> counts_;
  std::vector<const void*> sources_;
  std::vector<double> local_weights_;
  std::vector<std::byte> packed_;
  std::vector<std::byte> host_sums_;
};

}  // namespace gradsync::detail::host
