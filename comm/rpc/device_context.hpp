// A *device context* holds RPC's memory pools and streams for one CUDA device, or for the host. Every tensor that it
// takes or returns has its `stream` set.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "comm/base/deadline.hpp"
#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// Thread-safe. No method waits for a device.
class DeviceContext {
 public:
  virtual ~DeviceContext() = default;

  /// Allocates memory that is not reused, once released, until `stream` has finished with it.
  virtual std::shared_ptr<void> allocate(std::size_t size_bytes, Stream stream) = 0;
  /// Makes `stream` wait for the tensor, and keeps its memory from being reused until `stream` is done with it.
  virtual void move_to_stream(Tensor& tensor, Stream stream) = 0;
  /// Writes `a + b` to `sum`, which may alias either. The elements must be floating-point.
  virtual void add(const Buffer& a, const Buffer& b, void* sum, Stream stream) = 0;
  /// Calls `work` with this as CUDA's current device.
  virtual void run_on_device(const std::function<void()>& work) = 0;

  /// Adds the tensor to `packet` as a payload in host memory, starting a copy if one is needed. With `may_change`, the
  /// elements are read before any later work of this thread (on the host) or of the tensor's stream (on a device).
  virtual void stage(const Tensor& tensor, bool may_change, Packet& packet) = 0;
  /// Returns host memory into which MPI can receive a tensor for this device.
  virtual std::shared_ptr<void> host_buffer(std::size_t size_bytes) = 0;
  /// Turns a received payload into a tensor on this device. Any copy runs on a stream that this context owns.
  virtual Tensor unstage(const TensorInfo& description, const Payload& received) = 0;

  /// Releases the memory that the streams have finished using.
  virtual void release_finished() {}
};

std::shared_ptr<DeviceContext> make_cuda_context(Device device, Timeout timeout);

/// An agent's device contexts, each made when it is first needed.
class DeviceContexts {
 public:
  explicit DeviceContexts(Timeout timeout);

  /// Returns the device's context, and rejects a device that does not exist.
  DeviceContext& of(Device device);
  Tensor allocate(std::size_t count, DType dtype, Device device);
  /// Rejects a tensor with an invalid buffer or stream, and fills in its stream. `what` names it in the error.
  void check_tensor(std::string_view what, Tensor& tensor);
  void to_current_stream(Tensor& tensor);
  void release_finished();

 private:
  Timeout timeout_;
  std::shared_ptr<DeviceContext> host_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<DeviceContext>> devices_;
};

/// Rejects `cudaStreamPerThread` and a stream under graph capture, since the agent's threads could not use them.
void require_plain_stream(std::string_view what, Device device, Stream stream);

/// Tests the use count, because a null `shared_ptr` can still own something.
inline bool has_owner(const Tensor& tensor) { return tensor.owner.use_count() > 0; }
inline Stream stream_of(const Tensor& tensor) { return tensor.stream.value_or(Stream()); }

}  // namespace gradsync::detail::remote
