#include "reducer/autograd/nodes.hpp"

#include <fmt/format.h>

#include "comm/operation.hpp"
#include "comm/refuse.hpp"

namespace gradsync {
namespace autograd {

Node::Node(std::string name, std::vector<Edge> inputs, const NodeOptions& options)
    : name_(std::move(name)),
      inputs_(std::move(inputs)),
      outputs_(options.outputs),
      device_(options.device),
      stream_(options.stream.value_or(current_stream(device_))) {
  detail::remote::require_plain_stream(name_, device_, stream_);
}

// In a loop, since a long chain of nodes would overflow the stack.
Node::~Node() {
  while (!inputs_.empty()) {
    const std::shared_ptr<Node> input = std::move(inputs_.back().node);
    inputs_.pop_back();
    if (input.use_count() != 1) continue;
    for (Edge& further : std::exchange(input->inputs_, {})) inputs_.push_back(std::move(further));
  }
}

Edge leaf(std::string name, Device device) {
  return {std::make_shared<detail::remote::LeafNode>(std::move(name), device)};
}
Edge leaf(Reducer& reducer, ParameterId id) { return {std::make_shared<detail::remote::ReducerNode>(reducer, id)}; }

}  // namespace autograd

namespace detail::remote {

SendNode::SendNode(const Tensor& sent)
    : Node("a tensor that was sent", {sent.edge}, {.device = sent.buffer.device, .stream = sent.stream}) {}

ReducerNode::ReducerNode(Reducer& reducer, ParameterId id)
    : EndNode(fmt::format("the Reducer's parameter {}", id), reducer.gradient(id).device), reducer_(reducer), id_(id) {}

void ReducerNode::add_and_mark(const Tensor& gradient, Sites& sites) {
  const Gradient held = reducer_.gradient(id_);
  const Buffer sum{held.data, held.count, held.dtype, held.device};
  require_like(sum, gradient.buffer, *this);
  const std::lock_guard lock(mutex_);
  sites.of(device()).add(sum, gradient.buffer, sum.data, stream());
  reducer_.mark_ready(id_, {.stream = stream()});
}

void require_like(const Buffer& like, const Buffer& gradient, const Node& node) {
  if (like.count == gradient.count && like.dtype == gradient.dtype && like.device == gradient.device) return;
  const auto text = [](const Buffer& buffer) {
    return fmt::format("{} of {} on {}", buffer.count, name_of(buffer.dtype), describe(buffer.device));
  };
  refuse("a gradient for {:?} has {}, where {} are needed", node.name(), text(gradient), text(like));
}

void accumulate(std::optional<Tensor>& sum, Tensor term, const Node& node, Sites& sites) {
  sites.to_current_stream(term);
  if (!sum) {
    sum = std::move(term);
    return;
  }
  const Buffer& like = sum->buffer;
  require_like(like, term.buffer, node);
  sites.to_current_stream(*sum);
  Tensor total = sites.allocate(like.count, like.dtype, like.device);
  sites.of(like.device).add(like, term.buffer, total.buffer.data, stream_of(total));
  total.shape = std::move(term.shape);
  sum = std::move(total);
}

}  // namespace detail::remote
}  // namespace gradsync
