#pragma once

#include <array>
#include <cstdint>

namespace gradsync::kernels {

using Words = std::array<std::uint64_t, 2>;

/// Flags and counters in pinned memory that the GPU and the host share, so that the host can poll without a CUDA call.
struct Signals {
  /// The low bits of the numbers of the last operations that the group's stream has started and ended.
  std::uint32_t started = 0;
  std::uint32_t ended = 0;
  /// How many operations in CUDA graphs have started and ended.
  std::uint64_t started_in_graphs = 0;
  std::uint64_t ended_in_graphs = 0;

  /// Set by the host when the group fails, which is before any abort, and by a kernel that finds a mismatch.
  std::uint64_t failed = 0;
  /// Set by the host to end a kernel that holds its stream.
  std::uint64_t released = 0;

  /// The id of the first check that found a mismatch, or 0. `seen` is written before it.
  std::uint64_t mismatch = 0;
  Words seen{};
};

/// A checksum in device memory that the ranks allreduce after a step, to confirm that all of them finished it.
struct StepToken {
  /// Counts the tokens made, so that each replay of a graph has a new one.
  std::uint64_t counter = 0;
  std::uint64_t own = 0;
  /// Starts as this rank's contribution, and is then summed over the ranks in place.
  std::uint64_t total = 0;
};

}  // namespace gradsync::kernels
