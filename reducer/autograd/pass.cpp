#include "reducer/autograd/pass.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"
#include "comm/rpc/disposal.hpp"

namespace gradsync::detail::remote {

void check_gradient(std::string_view what, Tensor& gradient, DeviceContexts& devices) {
  if (!is_floating(gradient.buffer.dtype)) reject("{} has the type {}", what, name_of(gradient.buffer.dtype));
  if (!has_owner(gradient)) reject("{} has no owner to keep it alive", what);
  devices.check_tensor(what, gradient);
  gradient.edge = {};
}

std::vector<SendRef> Pass::explore(const std::vector<Edge>& edges) {
  std::vector<SendRef> reached;
  std::vector<Task*> unexplored;
  for (const Edge& edge : edges) expect(edge, unexplored);
  while (!unexplored.empty()) {
    Task& task = *unexplored.back();
    unexplored.pop_back();
    for (const Edge& input : task.node->inputs()) task.terms.push_back(input.node ? expect(input, unexplored) : 0);
    if (const auto* receive = dynamic_cast<const ReceiveNode*>(task.node.get())) {
      const SendRef& send = reached.emplace_back(send_of(*receive));
      task.terms.push_back(receivers_[{send.worker, send.send_id}]++);
    }
  }
  return reached;
}

std::size_t Pass::expect(const Edge& edge, std::vector<Task*>& unexplored) {
  const Node& node = *edge.node;
  if (edge.output >= node.outputs())
    reject("{:?} has no output {}, only {} in all", node.name(), edge.output, node.outputs());
  Task& task = tasks_[&node];
  if (!task.node) {
    task.node = edge.node;
    task.sums.resize(node.outputs());
    unexplored.push_back(&task);
  }
  ++task.dependencies;
  return task.sums[edge.output].expect();
}

SendRef Pass::send_of(const ReceiveNode& node) const {
  if (const auto state = node.state.lock(); !state || state != state_.lock()) {
    reject("it has reached {}, whose call was made {}. Make the call in this context, or clear the tensor's edge",
           node.name(), node.route.context.id == 0 ? "outside any context" : "in another context");
  }
  return {node.route.peer, node.send_id};
}

void Pass::deliver(Edge edge, std::size_t term, std::optional<Tensor> gradient) {
  {
    const std::lock_guard lock(mutex_);
    inbox_.push_back({std::move(edge), term, std::move(gradient)});
  }
  changed_.notify_all();
}

std::shared_ptr<Call> Pass::start_call(CallSpec call) {
  const std::size_t gradients = call.handler == kGradient ? 1 : 0;
  const auto close = [self = this, alive = Disposal::foreign(shared_from_this()), gradients](const Delivery& reply) {
    if (reply.fault) self->fail(*reply.fault);
    const std::lock_guard lock(self->mutex_);
    --self->open_calls_;
    self->open_gradients_ -= gradients;
    self->changed_.notify_all();
  };
  call.on_done = close;
  {
    const std::lock_guard lock(mutex_);
    ++open_calls_;
    open_gradients_ += gradients;
  }
  try {
    return core_.client().call(std::move(call));
  } catch (...) {
    close({});
    throw;
  }
}

bool Pass::run(Clock::time_point until, Clock::time_point deadline) {
  while (collect(until)) {
    if (Clock::now() >= until) return false;
    if (ready_sinks_.empty() && ready_.empty()) continue;
    const bool is_sink = !ready_sinks_.empty();
    auto entry = tasks_.extract(is_sink ? ready_sinks_.front() : ready_.back());
    is_sink ? ready_sinks_.pop_front() : ready_.pop_back();
    execute(entry.mapped(), deadline);
  }
  return true;
}

bool Pass::collect(Clock::time_point until) {
  std::unique_lock lock(mutex_);
  const auto finished = [&] { return tasks_.empty() && open_calls_ == 0; };
  if (ready_sinks_.empty() && ready_.empty() && Clock::now() < until) {
    const std::shared_ptr<Node> last = std::exchange(running_, {});
    changed_.wait_until(lock, until, [&] { return fault_ || !inbox_.empty() || finished(); });
  }
  // If a local node overran the deadline, the calls timed out because of it, so let `run` report that node instead.
  if (fault_ && fault_->timed_out && running_ && Clock::now() >= until) return true;
  if (fault_) fault_->raise();
  if (finished()) return false;
  std::vector<Arrival> arrivals = std::exchange(inbox_, {});
  lock.unlock();
  for (Arrival& arrival : arrivals) add_gradient(arrival.edge, arrival.term, std::move(arrival.gradient));
  return true;
}

void Pass::add_gradient(const Edge& edge, std::size_t term, std::optional<Tensor> gradient) {
  Task& task = tasks_.at(edge.node.get());
  const Node& node = *task.node;
  const StreamGuard forward_stream(node.device(), node.stream());
  task.sums[edge.output].add(term, std::move(gradient), node, core_.devices());
  if (--task.dependencies > 0) return;
  node.inputs().empty() ? ready_sinks_.push_back(&node) : ready_.push_back(&node);
}

void Pass::execute(Task& task, Clock::time_point deadline) {
  Node& node = *task.node;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Node> previous = std::exchange(running_, task.node);
  lock.unlock();

  const StreamGuard forward_stream(node.device(), node.stream());
  Gradients gradients;
  for (OrderedSum& sum : task.sums) gradients.push_back(sum.take());
  std::optional<Tensor>& first = gradients.front();
  if (const auto* receive = dynamic_cast<const ReceiveNode*>(&node)) {
    send_back(*receive, task.terms.front(), std::move(first), deadline);
  } else if (auto* parameter = dynamic_cast<ReducerNode*>(&node)) {
    if (first) parameter->add_and_mark(*first, core_.devices());
  } else if (dynamic_cast<const LeafNode*>(&node) != nullptr) {
    if (const auto state = state_.lock(); state && first)
      state->add_gradient(task.node, std::move(*first), core_.devices());
  } else {
    run_user_node(task, std::move(gradients));
  }
}

void Pass::run_user_node(const Task& task, Gradients gradients) {
  Node& node = *task.node;
  const std::vector<Edge>& inputs = node.inputs();
  Gradients results(inputs.size());
  try {
    if (std::ranges::any_of(gradients, &std::optional<Tensor>::has_value)) {
      core_.devices().of(node.device()).run_on_device([&] { results = node.backward(std::move(gradients)); });
    }
    if (results.size() != inputs.size())
      reject("it returned {} gradients for {} inputs", results.size(), inputs.size());
    for (std::size_t index = 0; std::optional<Tensor> & result : results) {
      if (result && inputs[index].node)
        check_gradient(fmt::format("the gradient of input {}", index), *result, core_.devices());
      ++index;
    }
  } catch (...) {
    Fault fault = Fault::caught(core_.rank());
    fault.text = fmt::format("backward failed in {:?} on {}: {}", node.name(), core_.name(core_.rank()), fault.text);
    fault.raise();
  }
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (inputs[index].node) add_gradient(inputs[index], task.terms[index], std::move(results[index]));
  }
}

void Pass::send_back(const ReceiveNode& node, std::size_t term, std::optional<Tensor> gradient,
                     Clock::time_point deadline) {
  Message message{to_bytes(PassRequest{request_.context, request_.pass, {node.send_id}, term})};
  if (gradient) {
    require_matching(node.expected, gradient->buffer, node);
    message.tensors.push_back(std::move(*gradient));
  }
  start_call({.worker = node.route.peer,
              .handler = kGradient,
              .request = std::move(message),
              .deadline = deadline,
              .map = node.route.map_to_peer});
}

void Pass::fail(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  if (!fault_) fault_ = fault;
  changed_.notify_all();
}

void Pass::abort(const std::string& reason) {
  fail({fmt::format("backward was given up on {}: {}", core_.name(core_.rank()), reason), core_.rank()});
}

void Pass::drain(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, deadline, [&] { return open_calls_ == 0; });
}

Activity Pass::activity() const {
  const std::lock_guard lock(mutex_);
  if (running_) return {Activity::Kind::computing, running_->name()};
  return {open_gradients_ > 0 ? Activity::Kind::sending : Activity::Kind::waiting};
}

}  // namespace gradsync::detail::remote
