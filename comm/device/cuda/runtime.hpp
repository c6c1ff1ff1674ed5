// Owners of CUDA resources. A failed CUDA call throws `std::runtime_error`, which the backends turn into the group's
// failure.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include <gradsync/stream.hpp>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::cuda {

void check(cudaError_t status, const char* call);

/// Rejects a device that does not exist. `call` begins the message.
void require_device(std::string_view call, int device);

/// Whether an NVSwitch can sum for the device, as NCCL's NVLS needs.
bool supports_multicast(Device device);

/// Makes `stream` write a word of pinned memory when it gets here, after everything that its earlier work wrote. That
/// takes no kernel. Not for a stream that is being captured.
void write_when_reached(Stream stream, std::uint32_t* pinned, std::uint32_t value);

/// The runtime cannot tell a thread that chose device 0 from one that chose nothing. The driver can.
bool thread_has_context();

/// Makes a device current for a scope, so that the calling thread's own choice is left as it was. A thread that has
/// made none keeps this device, because going back to device 0 would create a context there.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

/// Prepares a thread of the library's own. Its queries will not break a graph capture on another thread.
void adopt_thread(Device device);

/// For a scope, lets this thread allocate and query although a graph is being captured, without breaking the capture.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline cudaStream_t native(Stream stream) { return static_cast<cudaStream_t>(stream.handle()); }

// Streams, events and memory are made on the current device.

/// A stream with no implicit order with the default stream. It has the highest priority, so that its few blocks do
/// not queue up behind all of backward's.
class OwnedStream {
 public:
  OwnedStream();

  [[nodiscard]] Stream view() const { return Stream(stream_.get()); }
  [[nodiscard]] cudaStream_t get() const { return stream_.get(); }
  [[nodiscard]] bool idle() const;

 private:
  std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> stream_;
};

class Event {
 public:
  enum class Timed : std::uint8_t { no, yes };

  explicit Event(Timed timed);
  Event() : Event(Timed::no) {}

  void record(Stream stream);
  /// Makes `stream` wait for the latest `record`. The event may be recorded again at once.
  void make_stream_wait(Stream stream) const;
  [[nodiscard]] bool reached() const;
  /// Both are timed, and have been reached.
  [[nodiscard]] double microseconds_since(const Event& other) const;

 private:
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_;
};

// Releasing memory may wait for the whole device, so it is given up on after `timeout`.

std::shared_ptr<void> own(void* data, cudaError_t (*release)(void*), Device device, Timeout timeout);
/// Not zeroed.
std::shared_ptr<void> allocate_device(std::size_t size_bytes, Device device, Timeout timeout);
/// Zeroed.
std::shared_ptr<void> allocate_pinned(std::size_t size_bytes, Device device, Timeout timeout);

}  // namespace gradsync::detail::cuda
