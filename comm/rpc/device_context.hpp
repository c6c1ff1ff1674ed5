// A *device context* holds the memory pools and the streams of the host or of one device. Every tensor in here has its
// `stream` set.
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

  /// For use on `stream`.
  virtual std::shared_ptr<void> allocate(std::size_t size_bytes, Stream stream) = 0;
  /// Makes `stream` wait for the tensor, and keeps its memory from being reused until `stream` is done with it.
  virtual void move_to_stream(Tensor& tensor, Stream stream) = 0;
  /// Of floating-point elements. `sum` may be one of the terms.
  virtual void add(const Buffer& a, const Buffer& b, void* sum, Stream stream) = 0;
  /// Calls `work` with this as CUDA's current device.
  virtual void run_on_device(const std::function<void()>& work) = 0;

  /// Adds a part to `packet`, and starts to bring the elements to where MPI can read them. If the tensor `may_change`,
  /// they are read before whatever is done next on this thread, or on the tensor's stream.
  virtual void stage(const Tensor& tensor, bool may_change, Packet& packet) = 0;
  /// Where MPI should put elements that are bound for this device.
  virtual std::shared_ptr<void> host_buffer(std::size_t size_bytes) = 0;
  /// Starts to bring them here from there, on a stream of this context's own.
  virtual Tensor unstage(const TensorInfo& description, const Payload& received) = 0;

  /// Lets go of the memory that streams are done with, and returns whether that was all.
  virtual void release_finished() {}
};

std::shared_ptr<DeviceContext> make_cuda_context(Device device, Timeout timeout);

/// An agent's device contexts, each made when it is first needed.
class DeviceContexts {
 public:
  explicit DeviceContexts(Timeout timeout);

  /// Rejects a device that does not exist.
  DeviceContext& of(Device device);
  Tensor allocate(std::size_t count, DType dtype, Device device);
  /// Rejects a tensor that cannot be what it claims, and else fills in its stream. `what` begins the message.
  void check_tensor(std::string_view what, Tensor& tensor);
  void to_current_stream(Tensor& tensor);
  void release_finished();

 private:
  Timeout timeout_;
  std::shared_ptr<DeviceContext> host_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<DeviceContext>> devices_;
};

/// Rejects a stream that other threads cannot use later.
void require_plain_stream(std::string_view what, Device device, Stream stream);

/// A pointer may be null and still own something.
inline bool has_owner(const Tensor& tensor) { return tensor.owner.use_count() > 0; }
inline Stream stream_of(const Tensor& tensor) { return tensor.stream.value_or(Stream()); }

}  // namespace gradsync::detail::remote
