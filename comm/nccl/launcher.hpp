#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/cuda/runtime.hpp"
#include "comm/nccl/communicator.hpp"
#include "cuda_kernels/kernels.hpp"

namespace gradsync::detail::nccl {

/// Equal on all ranks. Tests shrink it to reach every path with little data.
struct Tuning {
  /// What one round of a rank-order reduction carries. The scratch memory is twice this.
  std::size_t round_bytes = std::size_t{16} << 20;
};

/// Turns an operation into kernels and NCCL calls on one stream. One thread may use it at a time.
class Launcher {
 public:
  Launcher(Context context, Communicator& communicator, Stream stream, const Tuning& tuning);

  void launch(const Operation& operation, const Wait& wait);

  /// Whether a switch might do the group's sums (NVLS), which `ncclAvg` would rule out. The same on all ranks.
  void set_switch_may_sum(bool value) { switch_may_sum_ = value; }
  /// Allocates what rank-order reductions need, which otherwise the first of them does.
  void reserve_scratch();
  [[nodiscard]] const std::shared_ptr<void>& scratch() const { return scratch_; }

 private:
  [[nodiscard]] bool nccl_can_average(DType dtype, const Arithmetic& arithmetic) const;
  void allreduce(const Operation& operation, const Wait& wait);
  [[nodiscard]] kernels::Transform scaling(const Operation& operation) const;
  void load_scaled(const Operation& operation);
  void allreduce_in_rank_order(const Operation& operation, const Wait& wait);
  void reduce_scatter(const Operation& operation, const Wait& wait);
  /// Sends rank r `count` elements from `terms + r * stride`, and sums what arrives into `result`.
  void sum_in_rank_order(const Buffer& terms, std::size_t stride, void* result, const Operation& operation,
                         const Wait& wait);
  void exchange(ncclComm_t handle, const Buffer& first_sent, std::size_t stride, void* received) const;
  void move_data(ncclComm_t handle, const Operation& operation) const;
  [[nodiscard]] std::byte* scratch_half(std::size_t half) const;

  Context context_;
  Communicator& communicator_;
  Stream stream_;
  std::size_t ranks_;
  /// Each half of the scratch memory has one slot for each rank.
  std::size_t slot_bytes_;
  bool switch_may_sum_ = false;
  std::shared_ptr<void> scratch_;
  std::vector<Segment> segments_;
};

}  // namespace gradsync::detail::nccl
