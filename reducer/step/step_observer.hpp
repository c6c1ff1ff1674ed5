#pragma once

#include "reducer/reduction/bucket_reduction.hpp"

namespace gradsync::detail {

/// Receives the events of a Reducer's passes, to time or record them. The calls come in order, under the Reducer's
/// mutex, and must not wait for the device.
class StepObserver {
 public:
  struct Pass {
    bool sync = false;
    /// Whether the pass is being captured into a CUDA graph.
    bool captured = false;
    double weight = 1;
    const Plan& plan;
  };

  virtual ~StepObserver() = default;

  virtual void begin(const Pass& pass, Stream stream) = 0;
  /// `rows` says how many were given, if the parameter is sparse.
  virtual void hook(ParameterId /*id*/, Stream /*stream*/, std::optional<std::size_t> /*rows*/) {}
  /// The last gradient of the bucket is ready.
  virtual void bucket_ready(std::size_t /*index*/) {}
  /// The bucket is about to be launched. An observer may set its `timing`.
  virtual void bucket_launching(BucketLaunch& /*bucket*/) {}
  /// `finish`, `abandon` or the first `next_bucket` has been called.
  virtual void end_backward(Stream stream, bool abandoned) = 0;
  /// The pass's results are safe to use on `stream`.
  virtual void end_pass(Stream stream) = 0;
  /// The passes since the last reduction have been discarded.
  virtual void cancel() {}
};

}  // namespace gradsync::detail
