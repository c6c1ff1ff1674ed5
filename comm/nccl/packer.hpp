#pragma once

#include <span>
#include <vector>

#include "comm/nccl/pipeline.hpp"

namespace gradsync::detail::nccl {

/// Cuts collectives into the rounds of a `Pipeline`: to change type, to sum in rank order, to put shards in the order
/// of their owners, or to send many small buffers as one. Calls that have been added to the stream before are launched
/// with the first round.
class Packer {
 public:
  struct Reduction {
    DType dtype = DType::f32;
    /// The type that NCCL sees.
    DType wire = DType::f32;
    ncclRedOp_t op = ncclSum;
    /// Applied while packing.
    kernels::Transform transform{};
    /// Buffers that are not packed, but need the transform too. `wire` must then be `dtype`.
    std::span<const Segment> scaled_in_place{};
    /// If given, NCCL only moves the terms, and each owner sums them by this operation's arithmetic.
    const op::Reduction* in_rank_order = nullptr;
    /// Takes more rounds rather than the large scratch memory.
    bool small_scratch = false;
  };

  Packer(CommStream& stream, Pipeline& pipeline, const Tuning& tuning)
      : stream_(stream), pipeline_(pipeline), unpacked_bytes_(tuning.unpacked_bytes) {}

  // A source without data stands for zeros.

  /// `targets` have the counts of `sources`.
  void allreduce(std::span<const Buffer> sources, std::span<const Buffer> targets, const Reduction& reduction);
  /// Rank r receives the reduction of the arrays r in its `targets`.
  void reduce_scatter(Shards& sources, std::span<const Buffer> targets, const Reduction& reduction);
  /// In place.
  void all_gather(Shards& shards, DType dtype);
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

  /// For `total` elements that each take `element_bytes` of scratch memory. Unless they fit in one round, a round takes
  /// one of `parts` of that memory.
  [[nodiscard]] Chunking chunking(std::size_t total, std::size_t element_bytes, bool small_scratch,
                                  std::size_t parts = 2) const;
  void allreduce_widened(std::span<const Buffer> sources, std::span<const Buffer> targets, const Reduction& reduction);
  void send_widened_round(Pipeline::Scratch scratch, std::size_t count, const Reduction& reduction);
  /// The scratch memory of a round of one slice for each rank, without what a sum in rank order receives into.
  Buffer begin_sliced_round(Pipeline::Scratch scratch, std::size_t slice_count, const Reduction& reduction);
  void pack(const Reduction& reduction, bool first_round);
  /// Leaves the reduction of this rank's slice in place.
  void reduce_slices(const Buffer& slices, const Reduction& reduction);
  void add_all_gather(const Buffer& slices);
  /// These note the copies of [begin, begin + count) of `data` to and from the start of `packed`.
  void add_packing(Concatenation& data, std::size_t begin, std::size_t count, const Buffer& packed);
  void add_unpacking(const Buffer& packed, Concatenation& data, std::size_t begin, std::size_t count);

  CommStream& stream_;
  Pipeline& pipeline_;
  std::size_t unpacked_bytes_;
  /// The one being filled in.
  Pipeline::Round* round_ = nullptr;
  // A widened round's. Kept between calls, so that a steady step allocates nothing.
  std::vector<Piece> scattered_;
  std::vector<Piece> small_;
};

}  // namespace gradsync::detail::nccl
