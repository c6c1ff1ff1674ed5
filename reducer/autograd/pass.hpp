#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "reducer/autograd/messages.hpp"
#include "reducer/autograd/ordered_sum.hpp"

namespace gradsync::detail::remote {

/// One worker's part of one backward pass. First `explore` counts how many gradients each node will get; then `run`
/// runs each node when the last of them is in. Those two are called by one thread at a time, and the rest by any.
///
/// A node's gradients are numbered as `explore` meets their edges, and summed by those numbers. That order follows from
/// the shape of the graph alone, and not from when its calls were made or its gradients arrive.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  Pass(Core& core, const std::shared_ptr<ContextState>& state, PassRequest request)
      : core_(core), state_(state), request_(std::move(request)) {}

  /// Expects one more gradient at each edge. Returns the other workers' send nodes that it reaches for the first time.
  std::vector<SendRef> explore(const std::vector<Edge>& edges);
  /// `term` counts the times that `explore` was given this edge before.
  void deliver(Edge edge, std::size_t term, std::optional<Tensor> gradient);
  /// Makes a call that the pass waits for, and fails with.
  std::shared_ptr<Call> start_call(CallSpec call);
  /// Returns true when all nodes have run and all calls are answered, or false at `until`. Throws `CallError`.
  bool run(Clock::time_point until, Clock::time_point deadline);

  void abort(const std::string& reason);
  /// After a failure: waits for the calls to end, until `deadline` at most.
  void drain(Clock::time_point deadline);
  Activity activity() const;

 private:
  struct Task {
    std::shared_ptr<Node> node;
    std::size_t dependencies = 0;
    /// One for each output.
    std::vector<OrderedSum> sums;
    /// The number of each gradient that the node gives: one for each input, or the one that a receive node sends back.
    std::vector<std::size_t> terms;
  };

  struct Arrival {
    Edge edge;
    std::size_t term = 0;
    std::optional<Tensor> gradient;
  };

  /// Returns the number of one more gradient at `edge`. A node that is met for the first time joins `unexplored`.
  std::size_t expect(const Edge& edge, std::vector<Task*>& unexplored);
  SendRef send_of(const ReceiveNode& node) const;
  /// Takes in what has been delivered, and waits for it if no node is ready. Returns whether anything is left to do.
  bool collect(Clock::time_point until);
  void add_gradient(const Edge& edge, std::size_t term, std::optional<Tensor> gradient);
  void execute(Task& task, Clock::time_point deadline);
  void run_user_node(const Task& task, Gradients gradients);
  void send_back(const ReceiveNode& node, std::size_t term, std::optional<Tensor> gradient, Clock::time_point deadline);
  void fail(const Fault& fault);

  Core& core_;
  const std::weak_ptr<ContextState> state_;
  const PassRequest request_;

  std::unordered_map<const Node*, Task> tasks_;
  /// How many receive nodes lead to each send node, by its worker and number. Each `Future::get` makes one.
  std::map<std::pair<int, std::uint64_t>, std::size_t> receivers_;
  /// Nodes without inputs go first, since a hook or another worker waits for them. The rest go depth first.
  std::deque<const Node*> ready_sinks_;
  std::vector<const Node*> ready_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Arrival> inbox_;
  std::size_t open_calls_ = 0;
  std::size_t open_gradients_ = 0;
  std::optional<Fault> fault_;
  std::shared_ptr<Node> running_;
};

/// Rejects what cannot be a gradient, and prepares it for `Pass::deliver`. `what` begins the message.
void check_gradient(std::string_view what, Tensor& gradient, DeviceContexts& devices);

}  // namespace gradsync::detail::remote
