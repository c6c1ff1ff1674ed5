// The library's own autograd nodes. A tensor that crosses an RPC has a *send* node on the sender and a *receive* node
// on the receiver. In backward, the receive node's gradient is sent to the send node, as in PyTorch.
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

/// Passes its gradient on unchanged, on the stream on which the tensor was sent.
class SendNode final : public Node {
 public:
  explicit SendNode(const Tensor& sent)
      : Node("a tensor that was sent", {sent.edge}, {.device = sent.buffer.device, .stream = sent.stream}) {}
  Gradients backward(Gradients outputs) override { return outputs; }
};

/// A node with no inputs, where a worker's graph ends. `Pass::execute` handles its gradient without calling `backward`.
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

  /// The type, count and device that the gradient must have. The data pointer may dangle.
  Buffer expected;
  std::weak_ptr<ContextState> state;
  Route route;
  std::uint64_t send_id;
};

struct LeafNode final : SinkNode {
  using SinkNode::SinkNode;
};

/// Adds gradients to a Reducer's parameter. A parameter has one node, so one mutex and stream order the additions.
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
  /// Held across adding and marking ready, so that with concurrent passes the last hook comes after every addition.
  std::mutex mutex_;
};

/// Rejects a gradient that differs from `expected` in type, count or device.
void require_matching(const Buffer& expected, const Buffer& gradient, const Node& node);

/// Replaces `sum` with `sum + term`, computed on the current stream into new memory. An absent `sum` counts as zero.
void accumulate(std::optional<Tensor>& sum, Tensor term, const Node& node, DeviceContexts& devices);

}  // namespace gradsync::detail::remote
