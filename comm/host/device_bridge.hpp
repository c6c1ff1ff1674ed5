#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "comm/group/backend.hpp"

namespace gradsync::detail::mpi {

/// All that the MPI backend asks of a GPU. It is an interface so that the backend also builds without CUDA.
class DeviceBridge {
 public:
  virtual ~DeviceBridge() = default;

  // For the caller's threads.
  virtual void wait_stream(Stream stream) = 0;
  /// Notes everything followed so far. Marks are awaited in the order in which they were made.
  virtual void mark() = 0;
  virtual void zero(std::span<const Segment> segments, DType dtype, Stream stream) = 0;
  virtual std::shared_ptr<void> allocate(std::size_t size_bytes) = 0;

  // For the worker. Copies run in order on the bridge's own stream, and have finished after `flush`.
  virtual void adopt_thread() = 0;
  virtual void await_mark(const Wait& wait) = 0;
  [[nodiscard]] virtual std::byte* pinned() const = 0;
  virtual void copy(void* to, const void* from, std::size_t size_bytes) = 0;
  virtual void copy_segments(std::span<const Segment> segments, DType dtype) = 0;
  /// These two return device memory with a few results: f64 that add up to the sum of the squares, or the digests.
  virtual Buffer sum_squares(std::span<const Buffer> buffers) = 0;
  virtual Buffer digest(std::span<const Buffer> buffers) = 0;
  virtual void flush(const Wait& wait) = 0;
  /// After a failure: whether the copies came to rest.
  virtual bool settle() noexcept = 0;
};

/// Defined only in a build with CUDA.
std::unique_ptr<DeviceBridge> make_device_bridge(const Context& context, std::size_t pinned_bytes);

}  // namespace gradsync::detail::mpi
