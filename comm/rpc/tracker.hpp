#pragma once

#include <cstdint>
#include <memory>

#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// The way by which a tensor came.
struct Route {
  int peer = 0;
  /// From this worker's devices to the peer's.
  DeviceMap back{};
  Scope scope{};
};

/// How distributed autograd follows the users' calls. Thread-safe.
class Tracker {
 public:
  virtual ~Tracker() = default;

  /// The scope of a request that this thread is about to send to `callee`.
  virtual Scope contact(int callee) = 0;
  /// Makes `scope` this thread's until the result is dropped.
  virtual std::shared_ptr<void> enter(Scope scope) = 0;
  /// For a tensor that has an edge. Returns its origin.
  virtual std::uint64_t sending(Scope scope, const Tensor& tensor) = 0;
  /// For a tensor that has an origin. Returns its edge.
  virtual autograd::Edge received(const Route& route, std::uint64_t origin, const Tensor& tensor) = 0;
  /// The agent is closing.
  virtual void forget_all() = 0;
};

}  // namespace gradsync::detail::remote
