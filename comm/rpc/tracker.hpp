#pragma once

#include <cstdint>
#include <memory>

#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// Where a received tensor came from, and so where its gradient must be sent.
struct Route {
  int peer = 0;
  /// Maps this worker's devices to the peer's.
  DeviceMap map_to_peer{};
  ContextRef context{};
};

/// The hooks through which distributed autograd records the users' RPCs. Thread-safe.
class Tracker {
 public:
  virtual ~Tracker() = default;

  /// Notes that this thread is about to call `callee`, and returns the context to send with the request.
  virtual ContextRef record_call(int callee) = 0;
  /// Makes `context` the current one of this thread, until the result is dropped.
  virtual std::shared_ptr<void> enter(ContextRef context) = 0;
  /// Creates the send node of an outgoing tensor that needs a gradient, and returns its send id.
  virtual std::uint64_t record_send(ContextRef context, const Tensor& tensor) = 0;
  /// Creates the receive node of an incoming tensor that needs a gradient, and returns the edge to that node.
  virtual autograd::Edge record_receive(const Route& route, std::uint64_t send_id, const Tensor& tensor) = 0;
  /// Ends all contexts on this worker, because the agent is closing.
  virtual void release_all() = 0;
};

}  // namespace gradsync::detail::remote
