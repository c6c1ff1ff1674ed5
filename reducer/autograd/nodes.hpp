// The library's own nodes. A tensor that crosses a call has a *send* node on the worker that sent it, and a *receive*
// node on the other, whose gradient goes back to the first. A pass itself acts for the nodes that have no inputs.
#pragma once

#include <fmt/format.h>

#include <mutex>

#include <gradsync/autograd.hpp>

#include "comm/rpc/device_context.hpp"
#include "comm/rpc/tracker.hpp"

namespace gradsync::detail::remote {

using autograd::Edge;
using autograd::Gradients;
using autograd::Node;

class ContextState;

/// It only passes the gradient on, but does so on the stream of the forward pass.
class SendNode final : public Node {
 public:
  explicit SendNode(const Tensor& sent)
      : Node("a tensor that was sent", {sent.edge}, {.device = sent.buffer.device, .stream = sent.stream}) {}
  Gradients backward(Gradients outputs) override { return outputs; }
};

/// A node with no inputs.
class SinkNode : public Node {
 public:
  SinkNode(std::string name, Device device) : Node(std::move(name), {}, {.device = device}) {}
  Gradients backward(Gradients /*outputs*/) final { return {}; }
};

struct ReceiveNode final : SinkNode {
  ReceiveNode(std::string name, const Tensor& received, std::weak_ptr<ContextState> its_state, Route its_route,
              std::uint64_t its_send_id)
      : SinkNode(std::move(name), received.buffer.device),
        expected(received.buffer),
        state(std::move(its_state)),
        route(std::move(its_route)),
        send_id(its_send_id) {}

  /// Only its type, count and device are still valid.
  Buffer expected;
  std::weak_ptr<ContextState> state;
  Route route;
  std::uint64_t send_id;
};

struct LeafNode final : SinkNode {
  using SinkNode::SinkNode;
};

/// A parameter has only one, so that its additions are ordered by one mutex and one stream.
class ReducerNode final : public SinkNode {
 public:
  static std::shared_ptr<ReducerNode> of(const std::shared_ptr<ReducerCore>& reducer, ParameterId id,
                                         const Gradient& held);

  ReducerNode(std::weak_ptr<ReducerCore> reducer, ParameterId id, const Gradient& held)
      : SinkNode(fmt::format("the Reducer's parameter {}", id), held.device),
        reducer_(std::move(reducer)),
        id_(id),
        sum_{held.data, held.count, held.dtype, held.device} {}
  void add_and_mark(const Tensor& gradient, DeviceContexts& devices);

 private:
  std::weak_ptr<ReducerCore> reducer_;
  ParameterId id_;
  Buffer sum_;
  /// So that with passes side by side, the last hook still follows every addition.
  std::mutex mutex_;
};

/// Rejects a gradient that differs from `expected` in type, count or device.
void require_matching(const Buffer& expected, const Buffer& gradient, const Node& node);

/// Adds `term` to `sum`, which may be absent and is never written to, on the current stream.
void accumulate(std::optional<Tensor>& sum, Tensor term, const Node& node, DeviceContexts& devices);

}  // namespace gradsync::detail::remote
