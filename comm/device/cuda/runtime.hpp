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

/// Throws `UsageError`, starting with `call`, if the CUDA device does not exist.
void require_device(std::string_view call, int device);

/// Whether an NVSwitch can sum for the device, as NCCL's NVLS needs.
bool supports_multicast(Device device);

/// Enqueues a write of `value` to pinned memory, visible after all earlier writes of `stream`. It uses
/// cuStreamWriteValue32 and launches no kernel. The stream must not be capturing.
void write_when_reached(Stream stream, std::uint32_t* pinned, std::uint32_t value);

/// Returns whether this thread has a current CUDA context. cudaGetDevice cannot tell: it reports device 0 if not.
bool thread_has_context();

/// Makes a device current for a scope, like PyTorch's CUDAGuard. A thread that had no context keeps this device
/// afterwards, because switching back to device 0 would create a context there.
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

/// Sets the device of a library thread, and a capture mode in which its calls cannot break another thread's capture.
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

/// A non-blocking stream. It has the highest priority, so that its small kernels do not wait behind backward's.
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
  /// Both events must have been made with `Timed::yes`, and must have completed.
  [[nodiscard]] double microseconds_since(const Event& other) const;

 private:
  std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_;
};

// Freeing CUDA memory may synchronise the device, so the deleters of these pointers wait for at most `timeout`.

std::shared_ptr<void> own(void* data, cudaError_t (*release)(void*), Device device, Timeout timeout);
/// The memory is not initialised.
std::shared_ptr<void> allocate_device(std::size_t size_bytes, Device device, Timeout timeout);
/// The memory is zeroed, and mapped for the device.
std::shared_ptr<void> allocate_pinned(std::size_t size_bytes, Device device, Timeout timeout);

}  // namespace gradsync::detail::cuda
