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

/// A rank's memory and streams, on the host or on a device, which live as long as this does. It gives the thread a
/// current stream of its own, and calls that are given no stream use the current one.
class Machine {
 public:
  explicit Machine(Device device);

  /// Holds `values`, one element past an aligned address.
  Buffer buffer(const Values& values, DType dtype = DType::f32);
  Stream new_stream();

  /// Blocks until it is done.
  void write(const Buffer& buffer, const Values& values) const;
  [[nodiscard]] Values read(const Buffer& buffer, std::optional<Stream> stream = {}) const;
  /// Only puts the copy on the stream.
  void copy(const Buffer& to, const Buffer& from, std::optional<Stream> stream = {}) const;
  [[nodiscard]] bool idle(Stream stream) const;
  void wait(Stream stream) const;

 private:
  void copy_bytes(void* to, const void* from, std::size_t size_bytes, Stream stream) const;

  Device device_;
  std::vector<std::shared_ptr<void>> owned_;
  StreamGuard current_;
};

/// Holds up a device's stream until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(Stream stream);
  void open() { opening_.reset(); }

 private:
  std::unique_ptr<std::promise<void>> opening_ = std::make_unique<std::promise<void>>();
};

/// `count` elements of `buffer`, from number `first` on.
Buffer part(const Buffer& buffer, std::size_t first, std::size_t count);

}  // namespace gradsync::test
