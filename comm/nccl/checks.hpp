#pragma once

#include <cstdint>
#include <memory>

#include "comm/nccl/comm_stream.hpp"

namespace gradsync::detail::nccl {

/// Checks on the GPU, without blocking the host, that all ranks issued the same operation and completed it. NCCL
/// detects neither: it compares nothing between ranks, and an aborted kernel passes stale data on and ends normally.
///
/// A check that fails writes the number of its operation's flight record to `Signals::mismatch`, for the watchdog.
class Checks {
 public:
  /// Allocates on the current device. `signals` points to a `kernels::Signals`.
  Checks(CommStream& stream, std::shared_ptr<void> signals);

  // If one of these two fails, its kernel blocks the stream, so that the mismatched operation never runs. Each is an
  // NCCL launch of its own, because NCCL reorders the calls within a group.

  /// Collective. Checks that all ranks have the same signature.
  void compare(const Signature& signature, const Label& label);
  /// Checks that a send and its recv have the same types and counts.
  void compare_message(Call::Function function, std::span<const Buffer> buffers, int peer, const Label& label);

  /// Collective. Ends a step by summing a token from each rank; see `op::StepToken`. A rank's token is a hash of
  /// `history` and of a counter on the device, or a wrong one if the rank has failed. A rank records its failure before
  /// it aborts, so the total is wrong everywhere if any rank passed on corrupted data or launched other collectives.
  void check_step(const op::StepToken& token, std::uint64_t history, const Label& label);
  /// Collective. Runs after a user's collective, and fails unless all ranks were still healthy at its end.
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

/// Explains a failed check from this rank's knowledge alone. `seen` is `Signals::seen`.
Finding explain_mismatch(const Signature& signature, const kernels::Words& seen, int rank, int size);

}  // namespace gradsync::detail::nccl
