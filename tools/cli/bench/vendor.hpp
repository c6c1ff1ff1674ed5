#pragma once

#include <memory>
#include <span>

#include "tools/cli/bench/options.hpp"
#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// The bare calls of MPI or NCCL among the same ranks, as a program without gradsync would make them.
class Vendor {
 public:
  virtual ~Vendor() = default;

  [[nodiscard]] virtual const char* name_of(Collective collective) const = 0;
  /// Whether it has that collective for this many elements of this type.
  [[nodiscard]] virtual bool can(Collective collective, const Buffer& buffer) const = 0;
  /// On the compute stream. Reductions are sums, and rank 0 is the root. Allreduce and broadcast work on `output`.
  virtual void run(Collective collective, const Buffer& input, const Buffer& output) = 0;

  /// Starts averaging gradients in place, beside the compute stream and after what that has been given so far.
  virtual void start_average(std::span<const Buffer> gradients) = 0;
  /// Makes the compute stream wait for those.
  virtual void join() = 0;
};

std::unique_ptr<Vendor> make_mpi_vendor();
/// Collective.
std::unique_ptr<Vendor> make_nccl_vendor(const ProcessGroup& group, const Memory& memory);

}  // namespace gradsync::cli
