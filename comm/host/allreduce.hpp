#pragma once

#include <span>
#include <vector>

#include "comm/host/pieces.hpp"
#include "comm/host/shm/placement.hpp"
#include "comm/host/shm/zero_loads.hpp"
#include "comm/host/tuning.hpp"

namespace gradsync::detail::host {

/// Allreduce of host memory. Each element has one *owner*, which computes it and hands it to all, so ranks cannot
/// disagree. There are three ways for the terms to reach the owner:
///
/// - direct: on one host, in shared allocations. The owner reads and writes the others' memory in a single pass.
/// - staged: through each rank's stage, in rounds. Across hosts, an owner adds up its host's terms in the wide type and
///   completes the sum by messages with its counterparts, so that each element leaves a host once.
/// - flat: by messages alone. It keeps the order of the ranks whatever hosts they are on.
class Allreduce {
 public:
  /// `shm` is null if no host has two ranks.
  Allreduce(Transport& transport, ShmGroup* shm, SharedAllocations& allocations, const Tuning& tuning);

  /// How large a stage this needs.
  static std::size_t stage_bytes(const Hosts& hosts, const Tuning& tuning);

  /// Does `loads`, and reduces `buffers` as `operation` says. Both are host memory.
  void run(std::span<const Buffer> buffers, const op::Reduction& operation, const Wait& wait,
           std::span<const Segment> loads = {});

 private:
  struct Task {
    std::span<const Buffer> buffers;
    std::size_t count;
    /// All but the pointers and the count. Its weights are by rank, and its types are the wire's.
    Reduction params;
    const Wait& wait;
    bool narrowed;
  };

  void direct(const Task& task);
  void chunked(const Task& task);
  void reduce_own_slice(const Task& task, Concatenation& data, std::size_t begin, std::size_t count);
  void flat(const Task& task);
  /// Reduces `terms` of type `from` over `peers`, among whom this rank is number `self`, into `result` on all of them.
  void by_messages(const Task& task, std::span<const int> peers, std::size_t self, const Buffer& terms,
                   std::byte* result);
  [[nodiscard]] std::byte* slot(std::size_t local_rank, std::size_t owner) const {
    return shm_->area_bytes(local_rank) + (owner * slot_bytes_);
  }

  Transport& transport_;
  ShmGroup* shm_;
  Placement placement_;
  ZeroLoads zero_loads_;
  std::size_t round_bytes_;
  /// How many ranks of each host own a slice of a staged round: as many as the smallest host has.
  std::size_t owners_;
  /// A stage has one slot for each owner.
  std::size_t slot_bytes_;
  std::vector<int> all_ranks_;
  /// The ranks that have this rank's number within their hosts.
  std::vector<int> cross_ranks_;

  // Kept between calls, so that a steady step allocates nothing.
  std::vector<const void*> sources_;
  std::vector<void*> destinations_;
  std::vector<double> local_weights_;
  std::vector<std::byte> narrowed_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
};

}  // namespace gradsync::detail::host
