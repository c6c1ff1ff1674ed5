#pragma once

#include <span>
#include <vector>

#include "comm/nccl/pipeline.hpp"

namespace gradsync::detail::nccl {

/// Runs collectives through scratch memory, in the rounds of a `Pipeline`. That serves to change the type, to sum in
/// rank order, to sort shards by owner, or to send many small buffers as one. Calls already added to the stream are
/// launched with the first round.
class Packer {
 public:
  /// How the owners' slices of a round travel.
  enum class Sending : std::uint8_t {
    /// In one collective, with each slice padded to the longest. That suits shards, which are about equally long.
    padded,
    /// In a call for each owner, with no padding.
    by_owner,
  };

  struct Reduction {
    DType dtype = DType::f32;
    /// The type that NCCL sees.
    DType wire = DType::f32;
    ncclRedOp_t op = ncclSum;
    /// The packing kernel applies this scale and weight.
    kernels::Transform transform{};
    /// Buffers that are not packed, but need the transform too. `wire` must then be `dtype`.
    std::span<const Segment> scaled_in_place{};
    /// If given, NCCL only moves the terms, and each owner sums them by this operation's arithmetic.
    const op::Reduction* in_rank_order = nullptr;
    /// Whether to use more rounds rather than allocate the large scratch memory.
    bool small_scratch = false;
  };

  Packer(CommStream& stream, Pipeline& pipeline, const Tuning& tuning)
      : stream_(stream), pipeline_(pipeline), unpacked_bytes_(tuning.unpacked_bytes) {}

  // A source without data stands for zeros.

  /// `targets` have the counts of `sources`.
  void allreduce(std::span<const Buffer> sources, std::span<const Buffer> targets, const Reduction& reduction);
  /// Rank r receives the reduction of `sources.of(r)` in its `targets`.
  void reduce_scatter(Shards& sources, std::span<const Buffer> targets, const Reduction& reduction, Sending sending);
  /// Gathers each owner's shards in place.
  void all_gather(Shards& shards, DType dtype, Sending sending);
  void broadcast(std::span<const Buffer> bytes, int root);

 private:
  struct Chunking {
    Pipeline::Scratch scratch;
    /// The most elements of a round, as a multiple of 64 for each rank.
    std::size_t count;
  };

  struct Piece {
    Buffer source;
    Buffer target;
  };

  /// Chooses the scratch memory and the round size for `total` elements of `element_bytes` each. If they need several
  /// rounds, each gets 1/`parts` of the memory, so that one can be packed while another is sent.
  [[nodiscard]] Chunking chunking(std::size_t total, std::size_t element_bytes, bool small_scratch,
                                  std::size_t parts = 2) const;
  void allreduce_widened(std::span<const Buffer> sources, std::span<const Buffer> targets, const Reduction& reduction);
  void send_widened_round(Pipeline::Scratch scratch, std::size_t count, const Reduction& reduction);
  /// Begins a round of one slice for each rank and returns the slices. A rank-order sum gets as much again to receive.
  Buffer begin_sliced_round(Pipeline::Scratch scratch, std::size_t slice_count, const Reduction& reduction);
  void pack(const Reduction& reduction, bool first_round);
  /// Leaves the reduction of this rank's slice in place.
  void reduce_slices(const Buffer& slices, const Reduction& reduction);
  /// Does the same for just the first `count_of(owner)` elements of each owner's slice.
  template <class CountOf>
  void reduce_by_owner(const Buffer& slices, CountOf count_of, const Reduction& reduction);
  /// Sums the ranks' terms, which lie `stride` elements apart in the second half of the round, into `result`.
  void sum_in_order(const Buffer& result, std::size_t stride, const op::Reduction& reduction);
  void add_all_gather(const Buffer& slices);
  /// These add to the round the copies of [begin, begin + count) of `data` to and from the start of `packed`.
  void add_packing(Concatenation& data, std::size_t begin, std::size_t count, const Buffer& packed);
  void add_unpacking(const Buffer& packed, Concatenation& data, std::size_t begin, std::size_t count);

  CommStream& stream_;
  Pipeline& pipeline_;
  std::size_t unpacked_bytes_;
  /// The round that is being filled in.
  Pipeline::Round* round_ = nullptr;
  // The pieces of a widened round. They are kept between calls, so that a steady step allocates nothing.
  std::vector<Piece> scattered_;
  std::vector<Piece> small_;
};

}  // namespace gradsync::detail::nccl
