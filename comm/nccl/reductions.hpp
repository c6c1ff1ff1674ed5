#pragma once

#include <vector>

#include "comm/nccl/packer.hpp"

namespace gradsync::detail::nccl {

/// Launches allreduces and reduce-scatters. Each buffer is either reduced *directly*, where it lies, or *packed* into
/// scratch memory by a `Packer`. Packing is needed to change the wire type and to sum in rank order, and it pays for
/// many small buffers. One kernel packs some buffers and scales the others, and one NCCL group takes them all.
class Reductions {
 public:
  Reductions(CommStream& stream, Pipeline& pipeline, Packer& packer, const Tuning& tuning)
      : stream_(stream), pipeline_(pipeline), packer_(packer), unpacked_bytes_(tuning.unpacked_bytes) {}

  // These leave packed rounds pending in the pipeline, and leave the stores to the caller unless `loads_everything`.
  // `avoid_avg` rules out `ncclAvg`.

  void launch(const op::Allreduce& allreduce, bool avoid_avg);
  void launch(const op::ReduceScatter& scatter, bool avoid_avg);

 private:
  [[nodiscard]] Packer::Reduction params_for(const op::Reduction& reduction, bool avoid_avg) const;
  [[nodiscard]] bool scatters_directly(const op::ReduceScatter& scatter, const Buffer& buffer) const;
  void add_direct_scatter(const op::ReduceScatter& scatter, std::size_t index, ncclRedOp_t op);
  void clear_lists();
  /// Launches the direct calls, when nothing is packed.
  void launch_direct(const op::Reduction& reduction, const kernels::Transform& transform);
  /// With `loads_everything`, packs straight from the loads and unpacks straight to the stores. `target_of(index,
  /// buffer)` returns the part of a buffer that receives a result.
  template <class TargetOf>
  void begin_packing(const op::Reduction& reduction, TargetOf target_of);

  CommStream& stream_;
  Pipeline& pipeline_;
  Packer& packer_;
  std::size_t unpacked_bytes_;
  // These are kept between calls, so that a steady step allocates nothing.
  /// The direct buffers that a kernel must scale.
  std::vector<Segment> scaled_;
  /// The buffers to pack, and the buffers to unpack their results into.
  std::vector<Buffer> sources_;
  std::vector<Buffer> targets_;
  Partition packed_partition_;
  Shards shards_;
};

}  // namespace gradsync::detail::nccl
