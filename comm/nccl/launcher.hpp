#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/cuda/kernel_calls.hpp"
#include "comm/nccl/communicator.hpp"
#include "comm/nccl/tuning.hpp"
#include "comm/shards.hpp"

namespace gradsync::detail::nccl {

/// Turns an operation into kernels and NCCL calls on a stream of its own. One thread may use it at a time.
class Launcher {
 public:
  /// On the current device. With `captured`, all its launches go into CUDA graphs.
  Launcher(Context context, Communicator& communicator, const Tuning& tuning, bool captured);

  [[nodiscard]] Stream stream() const { return stream_.view(); }
  [[nodiscard]] const cuda::Kernels& kernels() const { return kernels_; }

  /// With `sums_only` it avoids `ncclAvg`, which would rule out NVLS and the symmetric kernels. That must be the same
  /// on all ranks.
  void launch(const Operation& operation, bool sums_only, const Wait& wait);

  /// After a failure that left kernels running.
  void keep_memory_forever() const;

 private:
  // In launcher.cpp: NCCL works on the caller's buffers.
  [[nodiscard]] bool nccl_can_average(DType dtype, const Arithmetic& arithmetic) const;
  void allreduce(const Operation& operation, const Wait& wait);
  [[nodiscard]] kernels::Transform scaling(const Operation& operation, DType wire) const;
  void load_scaled(const Operation& operation);
  void reduce_scatter(const Operation& operation, const Wait& wait);
  void norm(const Operation& operation, const Wait& wait);
  void digest(const Operation& operation);
  void exchange(ncclComm_t handle, const Buffer& first_sent, std::size_t stride, void* received) const;
  void move_data(ncclComm_t handle, const Operation& operation) const;

  // In launcher_packed.cpp: NCCL works on scratch memory, in rounds.
  [[nodiscard]] std::byte* scratch_half(std::size_t half);
  void reduce_packed(const Operation& operation, const Wait& wait);
  void find_endpoints(const Operation& operation);
  /// Reduces a round of one slice for each rank, leaving at least this rank's slice in place.
  void reduce_round(const Buffer& round, const Operation& operation, const Wait& wait);
  /// Sends rank r `count` elements from `terms + r * stride`, and sums what arrives into `result`.
  void sum_in_rank_order(const Buffer& terms, std::size_t stride, void* result, const Operation& operation,
                         const Wait& wait);
  void gather_shards(const Operation& operation, const Wait& wait);
  void broadcast(const Operation& operation, const Wait& wait);
  /// Add to `segments_` the copies of [begin, begin + count) of `data` to and from the start of `packed`.
  void note_packing(Concatenation& data, std::size_t begin, std::size_t count, const Buffer& packed);
  void note_unpacking(const Buffer& packed, Concatenation& data, std::size_t begin, std::size_t count);
  void copy_noted(DType from, DType to, const kernels::Transform& transform = {});

  Context context_;
  Communicator& communicator_;
  cuda::OwnedStream stream_;
  cuda::Kernels kernels_;
  std::size_t ranks_;
  std::size_t self_;
  /// Each half of the scratch memory has one slot for each rank.
  std::size_t slot_bytes_;
  std::size_t unpacked_bytes_;
  bool sums_only_ = false;
  /// Allocated when first needed.
  std::shared_ptr<void> scratch_;

  // Kept between calls, so that a steady step allocates nothing.
  std::vector<Segment> segments_;
  std::vector<Buffer> sources_;
  std::vector<Buffer> targets_;
  Shards shards_;
  Operation subtotals_{.kind = Kind::allreduce, .dtype = DType::f64};
};

}  // namespace gradsync::detail::nccl
