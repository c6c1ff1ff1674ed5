#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "reducer/autograd/messages.hpp"

namespace gradsync::detail::remote {

/// One worker's part of one backward pass. First `explore` counts how many gradients each node will get; then `run`
/// runs each node when the last of them is in. Those two are called by one thread at a time, and the rest by any.
class Pass : public std::enable_shared_from_this<Pass> {
 public:
  Pass(Core& core, const std::shared_ptr<Record>& record, About about)
      : core_(core), record_(record), about_(std::move(about)) {}

  /// Expects one more gradient at each edge. Returns the other workers' send nodes that it reaches for the first time.
  std::vector<Origin> explore(std::vector<Edge> edges);
  void deliver(Edge edge, std::optional<Tensor> gradient);
  /// Makes a call that the pass waits for, and fails with.
  void await(Order order);
  /// Returns true when all nodes have run and all calls are answered, or false at `until`. Throws `CallError`.
  bool run(Clock::time_point until, Clock::time_point deadline);

  void give_up(const std::string& reason);
  /// After a failure: waits for the calls to end, until `deadline` at most.
  void drain(Clock::time_point deadline);
  Activity activity() const;

 private:
  struct Task {
    std::shared_ptr<Node> node;
    std::size_t missing = 0;
    Gradients gradients;
  };

  struct Arrival {
    Edge edge;
    std::optional<Tensor> gradient;
  };

  Origin origin_of(const ReceiveNode& node) const;
  /// Takes in what has been delivered, and waits for it if no node is ready. Returns whether anything is left to do.
  bool collect(Clock::time_point until);
  void give(const Edge& edge, std::optional<Tensor> gradient);
  void execute(Task& task, Clock::time_point deadline);
  void differentiate(Task& task);
  void send_back(const ReceiveNode& node, std::optional<Tensor> gradient, Clock::time_point deadline);
  void fail(const Fault& fault);

  Core& core_;
  const std::weak_ptr<Record> record_;
  const About about_;

  std::unordered_map<const Node*, Task> tasks_;
  /// Nodes without inputs go first, since a hook or another worker waits for them. The rest go depth first.
  std::deque<const Node*> ready_ends_;
  std::vector<const Node*> ready_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Arrival> inbox_;
  std::size_t open_calls_ = 0;
  std::size_t open_gradients_ = 0;
  std::optional<Fault> fault_;
  std::shared_ptr<Node> running_;
};

/// Refuses what cannot be a gradient, and prepares it for `Pass::deliver`. `what` begins the message.
void admit_gradient(std::string_view what, Tensor& gradient, Sites& sites);

}  // namespace gradsync::detail::remote
