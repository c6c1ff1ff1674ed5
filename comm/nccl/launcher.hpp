#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/nccl/checks.hpp"
#include "comm/nccl/packer.hpp"

namespace gradsync::detail::nccl {

/// Turns an operation into kernels and NCCL calls on a stream of its own. NCCL works on the caller's buffers where it
/// can, and the rest goes through a `Packer`. One thread may use this at a time.
class Launcher {
 public:
  /// What the group has decided about one operation. All but `may_block` must be the same on all ranks.
  struct Terms {
    /// Avoids `ncclAvg`, which would rule out NVLS and is broken on a symmetric window.
    bool sums_only = false;
    /// If given, it is compared across the ranks first.
    const Signature* compared = nullptr;
    /// See `Checks::confirm`.
    bool confirmed = false;
    /// For `Kind::token`.
    std::uint64_t history = 0;
    /// See `Communicator::launch`.
    bool may_block = false;
  };

  /// On the current device. With `captured`, all its launches go into CUDA graphs.
  Launcher(const Context& context, const std::shared_ptr<Communicator>& communicator, std::shared_ptr<void> signals,
           const Tuning& tuning, bool captured);

  [[nodiscard]] Stream stream() const { return stream_.view(); }
  [[nodiscard]] cuda::Kernels& kernels() { return stream_.kernels(); }
  /// Throws if the device has an error to report. Any thread may call it.
  [[nodiscard]] bool idle() const { return stream_.idle() && pipeline_.idle(); }
  /// While idle, and not with `captured`.
  void forget_tables();

  /// Operations launched from now on start after the work that `stream` has been given so far.
  void wait_stream(Stream stream);
  /// Returns `CommStream::queue_entries`.
  std::size_t launch(const Operation& operation, const Terms& terms, const Wait& wait);
  /// Collective. Connects and allocates for the operations of a step, and launches nothing.
  void rehearse(std::span<const Operation* const> operations, bool sums_only, const Wait& wait);

 private:
  void dispatch(const Operation& operation, const Terms& terms, const Label& label);
  [[nodiscard]] bool nccl_can_average(DType dtype, const Arithmetic& arithmetic) const;
  [[nodiscard]] Packer::Reduction reduction_of(const Operation& operation, DType dtype) const;
  [[nodiscard]] bool reduces_in_place(const Operation& operation, const Buffer& buffer, bool pack_small) const;
  void add_reduction_in_place(Kind kind, const Buffer& buffer, ncclRedOp_t op);

  /// An allreduce or a reduction of shards.
  void reduce(const Operation& operation);
  void reduce_packed(const Operation& operation, const Packer::Reduction& reduction);
  void reduce_scatter(const Operation& operation);
  void gather_shards(const Operation& operation);
  void broadcast(const Operation& operation);
  void exchange_blocks(const Operation& operation);
  void send_or_receive(const Operation& operation, bool compared, const Label& label);
  void norm(const Operation& operation);
  void digest(const Operation& operation);

  CommStream stream_;
  Pipeline pipeline_;
  Packer packer_;
  Checks checks_;
  cuda::Event followed_;
  std::size_t unpacked_bytes_;
  bool sums_only_ = false;

  // Kept between calls, so that a steady step allocates nothing.
  std::vector<Segment> segments_;
  std::vector<Buffer> in_place_;
  std::vector<Buffer> sources_;
  std::vector<Buffer> targets_;
  Shards shards_;
  Operation subtotals_{.kind = Kind::allreduce, .dtype = DType::f64};
};

}  // namespace gradsync::detail::nccl
