#pragma once

#include <span>
#include <vector>

#include "comm/host/recursive_exchange.hpp"
#include "comm/host/shm/placement.hpp"
#include "comm/host/shm/zero_loads.hpp"
#include "comm/host/tuning.hpp"

namespace gradsync::detail::host {

/// Allreduce of host memory, as a reduce-scatter and an allgather. Each element has one *owner* rank, which reduces it
/// and hands the result to all, so that all get the same bits. The data reaches the owner in one of three ways:
///
/// - direct: on one host, in shared allocations. The owner reads and writes the others' memory in a single pass.
/// - chunked: in rounds, through each rank's staging area in shared memory. Across hosts, an owner sums its host's data
///   in the wide type, and completes the sum by messages with the same local rank of the other hosts.
/// - flat: by messages alone. With `deterministic` it sums in rank order, whatever hosts the ranks are on.
///
/// A small one on one host has no owners. Each rank sends its data along with its header and sums all in rank order,
/// which takes one barrier instead of two or three.
class Allreduce {
 public:
  /// `shm` is null if no host has two ranks.
  Allreduce(Transport& transport, ShmGroup* shm, SharedAllocations& allocations, const Tuning& tuning);

  /// Returns the size that each rank's shared-memory staging area must have.
  static std::size_t staging_bytes(const Hosts& hosts, const Tuning& tuning);

  /// Runs `loads`, and then reduces `buffers` in place with the arithmetic of `operation`. All are in host memory.
  void run(std::span<const Buffer> buffers, const op::Reduction& operation, const Wait& wait,
           std::span<const Segment> loads = {});

 private:
  struct Task {
    std::span<const Buffer> buffers;
    std::size_t count;
    /// Its pointers and count are unset. Its weights are indexed by rank, and its types are the wire type.
    Reduction params;
    const Wait& wait;
    bool narrowed;
  };

  void in_parcels(const Task& task);
  void direct(const Task& task);
  void chunked(const Task& task);
  void reduce_own_slice(const Task& task, Concatenation& data, std::size_t begin, std::size_t count);
  void flat(const Task& task, bool deterministic);
  [[nodiscard]] std::byte* slot(std::size_t local_rank, std::size_t owner) const {
    return shm_->staging_area(local_rank) + (owner * slot_bytes_);
  }

  Transport& transport_;
  ShmGroup* shm_;
  Placement placement_;
  ZeroLoads zero_loads_;
  std::size_t round_bytes_;
  /// Less than this is sent `in_parcels`.
  std::size_t parcel_limit_bytes_;
  /// How many ranks of each host own a slice of a round in `chunked`: as many as the smallest host has.
  std::size_t owners_;
  /// A shared-memory staging area has one slot of this size for each owner.
  std::size_t slot_bytes_;
  RecursiveExchange all_ranks_;
  RecursiveExchange across_hosts_;

  // Kept between calls, so that a steady step allocates nothing.
  std::vector<const void*> sources_;
  std::vector<void*> destinations_;
  std::vector<double> local_weights_;
  std::vector<std::byte> narrowed_;
  std::vector<std::byte> outgoing_;
};

}  // namespace gradsync::detail::host
