#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "reducer/autograd/messages.hpp"
#include "reducer/autograd/ordered_sum.hpp"

namespace gradsync::detail::remote {

/// One worker's part of one backward pass. First `explore` counts the gradients that each node will get; then `run`
/// runs each node once all have arrived. One thread at a time may call those two, and any thread may call the rest.
///
/// A node's gradients are numbered in the order in which `explore` meets their edges, and summed by those numbers. The
/// rounding thus depends only on the graph, and not on when calls were made or gradients arrive.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  Pass(Core& core, const std::shared_ptr<ContextState>& state, PassRequest request)
      : core_(core), state_(state), request_(std::move(request)) {}

  /// Walks the graph from `edges`, which each get one more gradient. Returns the send node of each new receive node.
  std::vector<SendRef> explore(const std::vector<Edge>& edges);
  /// Queues a gradient for `run`. `term` is its number in the sum: how often `explore` had met this edge before.
  void deliver(Edge edge, std::size_t term, std::optional<Tensor> gradient);
  /// Starts an RPC. The pass does not finish before the reply arrives, and fails if the call fails.
  std::shared_ptr<Call> start_call(CallSpec call);
  /// Runs nodes until all have run and all calls are answered, and returns true, or returns false at `until`. The calls
  /// that it makes expire at `deadline`. Throws `CallError`.
  bool run(Clock::time_point until, Clock::time_point deadline);

  void abort(const std::string& reason);
  /// Waits, after a failure, until the pass's calls have ended or `deadline` has passed.
  void drain(Clock::time_point deadline);
  Activity activity() const;

 private:
  struct Task {
    std::shared_ptr<Node> node;
    std::size_t dependencies = 0;
    /// The sum of the incoming gradients for each of the node's outputs.
    std::vector<OrderedSum> sums;
    /// The term number of each gradient that the node produces: one for each input, or one that a receive node sends.
    std::vector<std::size_t> terms;
  };

  struct Arrival {
    Edge edge;
    std::size_t term = 0;
    std::optional<Tensor> gradient;
  };

  /// Counts one more gradient for `edge` and returns its term number. A new node is added to `unexplored`.
  std::size_t expect(const Edge& edge, std::vector<Task*>& unexplored);
  SendRef send_of(const ReceiveNode& node) const;
  /// Adds the delivered gradients to their nodes, waiting for some if no node is ready. Returns whether work remains.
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
  /// How many receive nodes lead to each send node, by its worker and send id. Each `Future::get` creates one.
  std::map<std::pair<int, std::uint64_t>, std::size_t> receivers_;
  /// Ready sink nodes run first, since a hook or another worker waits for them. The other nodes run depth first.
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

/// Rejects a tensor that is not a valid gradient, and prepares it for `Pass::deliver`. `what` names it in the error.
void check_gradient(std::string_view what, Tensor& gradient, DeviceContexts& devices);

}  // namespace gradsync::detail::remote
