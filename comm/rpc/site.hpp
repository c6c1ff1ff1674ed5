// A *site* is the host or one device, as a place where tensors lie. Every tensor in here has its `stream` set.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/deadline.hpp"
#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// Thread-safe. No method waits for a device.
class Site {
 public:
  virtual ~Site() = default;

  /// For use on `stream`.
  virtual std::shared_ptr<void> allocate(std::size_t size_bytes, Stream stream) = 0;
  /// Makes `stream` wait for the tensor, and keeps its memory from being reused until `stream` is done with it.
  virtual void hand_over(Tensor& tensor, Stream stream) = 0;
  /// Of floating-point elements. `sum` may be one of the terms.
  virtual void add(const Buffer& a, const Buffer& b, void* sum, Stream stream) = 0;
  /// Calls `work` with this as CUDA's current device.
  virtual void visit(const std::function<void()>& work) = 0;

  /// Starts to bring the elements to where MPI can read them.
  virtual Part send_off(const Tensor& tensor) = 0;
  /// Where MPI should put elements that are bound for this site.
  virtual std::shared_ptr<void> landing(std::size_t size_bytes) = 0;
  /// Starts to bring them here from there, on a stream of the site's own.
  virtual Tensor take_in(const Description& description, const Part& landed) = 0;

  /// Lets go of the memory that streams are done with, and returns whether that was all.
  virtual bool sweep() = 0;
};

std::shared_ptr<Site> make_host_site();
std::shared_ptr<Site> make_cuda_site(Device device, Timeout timeout);

/// An agent's sites, each made when it is first needed.
class Sites {
 public:
  explicit Sites(Timeout timeout) : timeout_(timeout) {}

  /// Refuses a device that does not exist.
  Site& of(Device device);
  Tensor allocate(std::size_t count, DType dtype, Device device);
  /// Refuses a tensor that cannot be what it claims, and else fills in its stream. `what` begins the message.
  void admit(std::string_view what, Tensor& tensor);
  void to_current_stream(Tensor& tensor);
  bool sweep();

 private:
  Timeout timeout_;
  std::shared_ptr<Site> host_ = make_host_site();
  std::mutex mutex_;
  std::vector<std::shared_ptr<Site>> devices_;
};

/// Refuses a stream that other threads cannot use later.
void require_plain_stream(std::string_view what, Device device, Stream stream);

/// A pointer may be null and still own something.
inline bool has_owner(const Tensor& tensor) { return tensor.owner.use_count() > 0; }
inline Stream stream_of(const Tensor& tensor) { return tensor.stream.value_or(Stream()); }

}  // namespace gradsync::detail::remote
