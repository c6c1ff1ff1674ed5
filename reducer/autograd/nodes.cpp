#include "reducer/autograd/nodes.hpp"

#include <map>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"
#include "reducer/reducer_core.hpp"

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

// Input nodes are destroyed in a loop, since recursing along a long chain would overflow the stack.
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

Edge leaf(Reducer& reducer, ParameterId id) {
  const Gradient held = reducer.gradient(id);
  return {detail::remote::ReducerNode::of(detail::ReducerAccess::core(reducer), id, held)};
}

}  // namespace autograd

namespace detail::remote {

// A Reducer knows nothing of autograd, so its nodes are cached here. A later call drops those of destroyed Reducers.
std::shared_ptr<ReducerNode> ReducerNode::of(const std::shared_ptr<ReducerCore>& reducer, ParameterId id,
                                             const Gradient& held) {
  using Nodes = std::map<ParameterId, std::shared_ptr<ReducerNode>>;
  static std::mutex mutex;
  // It is never destroyed, because a handler's thread may outlive `main`.
  static auto& nodes = *new std::map<std::weak_ptr<ReducerCore>, Nodes, std::owner_less<>>;
  const std::lock_guard lock(mutex);
  std::erase_if(nodes, [](const auto& entry) { return entry.first.expired(); });
  std::shared_ptr<ReducerNode>& node = nodes[reducer][id];
  if (!node) node = std::make_shared<ReducerNode>(reducer, id, held);
  return node;
}

void ReducerNode::add_and_mark(const Tensor& gradient, DeviceContexts& devices) {
  const std::shared_ptr<ReducerCore> reducer = reducer_.lock();
  if (!reducer) reject("it has reached {}, but that Reducer has been destroyed", name());
  require_matching(sum_, gradient.buffer, *this);
  const std::lock_guard lock(mutex_);
  devices.of(device()).add(sum_, gradient.buffer, sum_.data, stream());
  reducer->runner.mark_ready(id_, {.stream = stream()});
}

void require_matching(const Buffer& expected, const Buffer& gradient, const Node& node) {
  if (expected.count == gradient.count && expected.dtype == gradient.dtype && expected.device == gradient.device)
    return;
  const auto text = [](const Buffer& buffer) {
    return fmt::format("{} of {} on {}", buffer.count, name_of(buffer.dtype), describe(buffer.device));
  };
  reject("a gradient for {:?} has {}, where {} are needed", node.name(), text(gradient), text(expected));
}

void accumulate(std::optional<Tensor>& sum, Tensor term, const Node& node, DeviceContexts& devices) {
  devices.to_current_stream(term);
  if (!sum) {
    sum = std::move(term);
    return;
  }
  const Buffer& expected = sum->buffer;
  require_matching(expected, term.buffer, node);
  devices.to_current_stream(*sum);
  Tensor total = devices.allocate(expected.count, expected.dtype, expected.device);
  devices.of(expected.device).add(expected, term.buffer, total.buffer.data, stream_of(total));
  total.shape = std::move(term.shape);
  sum = std::move(total);
}

}  // namespace detail::remote
}  // namespace gradsync
