#pragma once

#include <gradsync/buffer.hpp>
#include <gradsync/config.hpp>

namespace gradsync {

/// A view of a CUDA stream, made as `Stream(cuda_stream)`. The default is CUDA's legacy default stream.
class Stream {
 public:
  constexpr Stream() = default;
  constexpr explicit Stream(void* handle) : handle_(handle) {}

  [[nodiscard]] constexpr void* handle() const { return handle_; }

  friend constexpr bool operator==(Stream a, Stream b) { return a.handle_ == b.handle_; }
  friend constexpr bool operator!=(Stream a, Stream b) { return !(a == b); }

 private:
  void* handle_ = nullptr;
};

/// Returns the stream that this thread's calls use on `device` unless they name one. That is the stream of the
/// innermost `StreamGuard`, or else the default stream.
GRADSYNC_API Stream current_stream(Device device);

/// Makes `stream` this thread's current stream on `device` for a scope. It does not change CUDA's current device.
class GRADSYNC_API StreamGuard {
 public:
  StreamGuard(Device device, Stream stream);
  ~StreamGuard();
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;

 private:
  Device device_;
  Stream previous_;
};

}  // namespace gradsync
