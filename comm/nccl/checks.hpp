#pragma once

#include <cstdint>
#include <memory>

#include "comm/nccl/comm_stream.hpp"

namespace gradsync::detail::nccl {

/// Makes sure, on the device and with no wait on the host, that the ranks did the same thing and did it to the end.
/// NCCL compares nothing between ranks, and an aborted kernel passes stale data on and ends normally.
///
/// A check that fails leaves the number of its operation's flight record in `Signals::mismatch`, for the watchdog.
class Checks {
 public:
  /// On the current device. `signals` is a `kernels::Signals`.
  Checks(CommStream& stream, std::shared_ptr<void> signals);

  // These two hold the stream if they fail, so that what follows does not run. Each is a launch of its own, because
  // NCCL reorders the calls of a group.

  /// Collective. All ranks must bring the same signature.
  void compare(const Signature& signature, const Label& label);
  /// Ahead of a send or a recv, whose other end must have the same types and counts.
  void compare_message(Call::Function function, std::span<const Buffer> buffers, int peer, const Label& label);

  /// Collective. Ends a step by summing a token from each rank; see `op::StepToken`. A rank's token is a hash of
  /// `history` and of a counter on the device, or a wrong one if the rank has failed. A rank records its failure before
  /// it aborts, so if any rank can have passed on garbage, or had another history, no rank finds the total that it
  /// expects.
  void check_step(const op::StepToken& token, std::uint64_t history, const Label& label);
  /// Collective. Follows a collective of the caller's, and fails unless all ranks were still healthy at its end.
  void confirm(const Label& label) { sum_tokens(0, &memory().skip, nullptr, label); }

 private:
  /// The layout of `memory_`, which is on the device. The host only takes the addresses of its members.
  struct Memory {
    kernels::Words words;
    kernels::StepToken token;
    /// The skip flag for `confirm`, which no optimiser reads.
    float skip;
  };

  void sum_tokens(std::uint64_t history, float* skip, double* norm, const Label& label);
  [[nodiscard]] Memory& memory() const { return *static_cast<Memory*>(memory_.get()); }
  [[nodiscard]] kernels::Signals* signals() const { return static_cast<kernels::Signals*>(signals_.get()); }
  [[nodiscard]] cudaStream_t native() const { return cuda::native(stream_.view()); }

  CommStream& stream_;
  std::shared_ptr<void> signals_;
  std::shared_ptr<void> memory_;
};

/// What a failed check means, as far as this rank can tell by itself. `seen` is `Signals::seen`.
Finding explain_mismatch(const Signature& signature, const kernels::Words& seen, int rank, int size);

}  // namespace gradsync::detail::nccl
