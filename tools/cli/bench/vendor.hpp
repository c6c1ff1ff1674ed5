#pragma once

#include <memory>
#include <span>

#include "tools/cli/bench/options.hpp"
#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// Plain MPI or NCCL calls among the same ranks, as a program without gradsync would make them.
class Vendor {
 public:
  virtual ~Vendor() = default;

  [[nodiscard]] virtual const char* name_of(Collective collective) const = 0;
  /// Whether it has that collective for this many elements of this type.
  [[nodiscard]] virtual bool supports(Collective collective, const Buffer& buffer) const = 0;
  /// Runs on the compute stream. Reductions are sums, and rank 0 is the root. Allreduce and broadcast work in place on
  /// `output`.
  virtual void run(Collective collective, const Buffer& input, const Buffer& output) = 0;

  /// Starts averaging gradients in place on a side stream, after the work queued on the compute stream so far.
  virtual void start_average(std::span<const Buffer> gradients) = 0;
  /// Makes the compute stream wait for all averages that were started.
  virtual void join() = 0;
};

std::unique_ptr<Vendor> make_mpi_vendor();
/// Creates a communicator of its own, so all ranks must call it.
std::unique_ptr<Vendor> make_nccl_vendor(const ProcessGroup& group, const Memory& memory);

}  // namespace gradsync::cli
