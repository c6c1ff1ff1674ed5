#pragma once

#include <future>
#include <memory>
#include <optional>
#include <vector>

#include <gradsync/stream.hpp>

#include "tests/support/numbers.hpp"

namespace gradsync::test {

/// How many CUDA devices can be used, real or simulated.
int device_count();

/// Owns a rank's buffers and streams, on the host or on a device. It makes a new stream current on the calling thread,
/// and methods that are given no stream use the current one.
class Machine {
 public:
  explicit Machine(Device device);

  /// Returns a new buffer that contains `values`. It starts one element past an aligned address, to test misalignment.
  Buffer buffer(const Values& values, DType dtype = DType::f32);
  Stream new_stream();

  /// Blocks until the values have been written.
  void write(const Buffer& buffer, const Values& values) const;
  [[nodiscard]] Values read(const Buffer& buffer, std::optional<Stream> stream = {}) const;
  /// Enqueues the copy on the stream, and does not wait for it.
  void copy(const Buffer& to, const Buffer& from, std::optional<Stream> stream = {}) const;
  [[nodiscard]] bool idle(Stream stream) const;
  void wait(Stream stream) const;

 private:
  void copy_bytes(void* to, const void* from, std::size_t size_bytes, Stream stream) const;

  Device device_;
  std::vector<std::shared_ptr<void>> owned_;
  StreamGuard current_;
};

/// Blocks a CUDA stream until the gate is opened or destroyed.
class Gate {
 public:
  explicit Gate(Stream stream);
  void open() { opening_.reset(); }

 private:
  std::unique_ptr<std::promise<void>> opening_ = std::make_unique<std::promise<void>>();
};

/// Returns `count` elements of `buffer`, starting at index `first`.
Buffer part(const Buffer& buffer, std::size_t first, std::size_t count);

}  // namespace gradsync::test
