// The bodies of the kernels that report progress and check that ranks agree. Each runs as one block, of which the
// first thread does the work.
#pragma once

#include "cuda_kernels/digest_term.hpp"
#include "cuda_kernels/kernels.hpp"
#include "cuda_kernels/lanes.cuh"

namespace gradsync::kernels {

/// Reads a word that the host may be writing.
GRADSYNC_ANYWHERE std::uint64_t load_signal(const std::uint64_t& word) {
#ifdef __CUDA_ARCH__
  return *static_cast<const volatile std::uint64_t*>(&word);
#else
  return __atomic_load_n(&word, __ATOMIC_ACQUIRE);
#endif
}

/// Writes a word that the host polls. The host sees this thread's earlier writes no later than this one.
GRADSYNC_ANYWHERE void store_signal(std::uint64_t& word, std::uint64_t value) {
#ifdef __CUDA_ARCH__
  __threadfence_system();
  *static_cast<volatile std::uint64_t*>(&word) = value;
  __threadfence_system();
#else
  __atomic_store_n(&word, value, __ATOMIC_RELEASE);
#endif
}

/// Reports only the first failure, because a mismatch after the group has failed is just a consequence.
GRADSYNC_ANYWHERE void report_mismatch(Signals& signals, std::uint64_t id, const Words& seen) {
  if (load_signal(signals.failed) != 0) return;
  signals.seen = seen;
  store_signal(signals.mismatch, id);
  store_signal(signals.failed, 1);
}

struct TickKernel {
  std::uint64_t* counter = nullptr;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (thread.index != 0) return;
#ifdef __CUDA_ARCH__
    atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
#else
    __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
#endif
  }
};

struct WriteKernel {
  Words* to = nullptr;
  Words words{};
  const Signals* signals = nullptr;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (thread.index == 0) *to = load_signal(signals->failed) == 0 ? words : Words{~words[0], ~words[1]};
  }
};

struct CompareKernel {
  Comparison comparison;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (thread.index != 0) return;
#ifdef __CUDA_ARCH__
    while (!may_end()) __nanosleep(100'000);
#endif
  }

  [[nodiscard]] GRADSYNC_ANYWHERE bool may_end() const {
    const Words seen = *comparison.seen;
    if ((((seen[0] ^ comparison.expected[0]) | (seen[1] ^ comparison.expected[1])) & comparison.mask) == 0) return true;
    report_mismatch(*comparison.signals, comparison.id, seen);
    return load_signal(comparison.signals->released) != 0;
  }
};

struct MakeTokenKernel {
  StepToken* token = nullptr;
  std::uint64_t history = 0;
  const Signals* signals = nullptr;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (thread.index != 0) return;
    // The token is odd, so `own * ranks` differs from `own`, and an allreduce that did nothing fails the check.
    token->own = digest_term(history, ++token->counter) | 1;
    // A failed rank sends an unrelated number. One such as 0 or -own could be cancelled by a second failed rank's.
    token->total = load_signal(signals->failed) == 0 ? token->own : digest_term(token->own, token->counter);
  }
};

struct CheckTokenKernel {
  TokenCheck check;

  GRADSYNC_ANYWHERE void operator()(Thread thread) const {
    if (thread.index != 0 || check.token->total == check.token->own * check.ranks) return;
    *check.skip = 1;
    if (check.norm != nullptr) {
      check.norm[0] = 0;
      check.norm[1] = 1;
    }
    report_mismatch(*check.signals, check.id, {});
  }
};

}  // namespace gradsync::kernels
