#pragma once

#include <cstddef>
#include <memory>

#include "comm/group/backend.hpp"

namespace gradsync::detail::host {

/// All that the host backend asks of a GPU. It is an interface so that the backend also builds without CUDA.
class DeviceBridge {
 public:
  virtual ~DeviceBridge() = default;

  // The caller's threads use these.

  virtual void wait_stream(Stream stream) = 0;
  /// Records an event after all the work passed to `wait_stream` so far. `await_mark` waits for the oldest such event.
  virtual void mark() = 0;
  virtual std::shared_ptr<void> allocate(std::size_t size_bytes, Memory memory) = 0;

  // The worker uses these. Copies and local work run in order on the bridge's stream, and `flush` waits for them.

  virtual void adopt_thread() = 0;
  virtual void await_mark(const Wait& wait) = 0;
  [[nodiscard]] virtual std::byte* pinned() const = 0;
  virtual void copy(void* to, const void* from, std::size_t size_bytes) = 0;
  virtual LocalWork& local_work() = 0;
  virtual void flush(const Wait& wait) = 0;
  /// After a failure, this waits briefly for the copies, and returns whether they have finished.
  virtual bool drain() noexcept = 0;
};

/// Defined only in a build with CUDA.
std::unique_ptr<DeviceBridge> make_device_bridge(const Context& context, std::size_t pinned_bytes);

}  // namespace gradsync::detail::host
