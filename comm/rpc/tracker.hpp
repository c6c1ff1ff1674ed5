#pragma once

#include <cstdint>
#include <memory>

#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// The way by which a tensor came.
struct Route {
  int peer = 0;
  /// From this worker's devices to the peer's.
  DeviceMap map_to_peer{};
  ContextRef context{};
};

/// How distributed autograd follows the users' calls. Thread-safe.
class Tracker {
 public:
  virtual ~Tracker() = default;

  /// The scope of a request that this thread is about to send to `callee`.
  virtual ContextRef record_call(int callee) = 0;
  /// Makes `context` this thread's until the result is dropped.
  virtual std::shared_ptr<void> enter(ContextRef context) = 0;
  /// For a tensor that has an edge. Returns its origin.
  virtual std::uint64_t record_send(ContextRef context, const Tensor& tensor) = 0;
  /// For a tensor that has an origin. Returns its edge.
  virtual autograd::Edge record_receive(const Route& route, std::uint64_t send_id, const Tensor& tensor) = 0;
  /// The agent is closing.
  virtual void release_all() = 0;
};

}  // namespace gradsync::detail::remote
