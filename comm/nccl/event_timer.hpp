#pragma once

#include <mutex>

#include "comm/device/cuda/runtime.hpp"
#include "comm/device/timing.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail::nccl {

/// Times each operation by a pair of CUDA events. Events give only intervals, so to relate them to the host's clock it
/// records one more on an idle stream, and waits for that.
class EventTimer {
 public:
  /// `context` must outlive it, and it must outlive the reading of its timings.
  explicit EventTimer(const Context& context) : context_(context) {}

  void mark_start(Timing& timing, Stream stream);
  static void mark_end(Timing& timing, Stream stream);

 private:
  struct Reference {
    cuda::OwnedStream idle;
    cuda::Event now{cuda::Event::Timed::yes};
  };

  void read(std::span<Timing* const> timings);

  const Context& context_;
  std::mutex mutex_;
  /// Made when first needed.
  std::unique_ptr<Reference> reference_;
};

}  // namespace gradsync::detail::nccl
