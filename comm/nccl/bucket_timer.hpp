#pragma once

#include <mutex>

#include "comm/device/cuda/runtime.hpp"
#include "comm/group/operation.hpp"

namespace gradsync::detail::nccl {

/// Times operations by a pair of events each. Events only give intervals, so it relates them to the host's clock by one
/// more, which it records on an idle stream and waits for. Use it on its device.
class BucketTimer {
 public:
  static void mark_start(Timing& timing, Stream stream);
  static void mark_end(Timing& timing, Stream stream);

  /// Fills in the times of operations that have finished.
  void read(std::span<Timing* const> timings, const Wait& wait);

 private:
  std::mutex mutex_;
  cuda::OwnedStream idle_;
  cuda::Event now_{cuda::Event::Timed::yes};
};

}  // namespace gradsync::detail::nccl
