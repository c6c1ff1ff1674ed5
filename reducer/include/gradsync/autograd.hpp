// Distributed autograd: a backward pass that crosses RPCs. The framework describes its own operations as nodes.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/reducer.hpp>
#include <gradsync/rpc.hpp>

namespace gradsync {

namespace detail::remote {
class Contexts;
}

namespace autograd {

/// A list of gradients, in which an absent one stands for zeros. The others have a floating-point type and an owner.
/// They may share their elements with other gradients, so they must never be written to.
using Gradients = std::vector<std::optional<rpc::Tensor>>;

struct NodeOptions {
  Device device{};                 ///< The device on which the operation ran.
  std::size_t outputs = 1;         ///< How many outputs it has.
  std::optional<Stream> stream{};  ///< The stream on which it ran, if not the current one.
};

/// One operation of the forward pass, or a whole stage that has a backward pass of its own.
class GRADSYNC_API Node {
 public:
  /// `name` appears in error messages. `inputs` are the edges of the operation's arguments.
  Node(std::string name, std::vector<Edge> inputs, const NodeOptions& options = {});

  virtual ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Takes a gradient for each output and returns one for each input. A pass calls it once, with the sums over all
  /// uses, or not at all if every gradient is absent. The pass's context and the node's device and stream are current,
  /// and the gradients are ready on the current streams. It may run on one of the agent's threads, in parallel with the
  /// nodes of other passes.
  virtual Gradients backward(Gradients outputs) = 0;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::vector<Edge>& inputs() const { return inputs_; }
  [[nodiscard]] std::size_t outputs() const { return outputs_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] Stream stream() const { return stream_; }

 private:
  std::string name_;
  std::vector<Edge> inputs_;
  std::size_t outputs_;
  Device device_;
  Stream stream_;
};

/// Creates a parameter's edge. Each context keeps its own gradient for it, summed on the stream that is current now.
GRADSYNC_API Edge leaf(std::string name, Device device = {});

/// Returns the edge of a Reducer's parameter, the same one at every call. As soon as a pass has the gradient, it is
/// added to `reducer.gradient(id)`, on the stream that was current at the first call, and is marked ready. So set
/// `Parameter::hooks` to the number of `backward` calls between `begin` and `finish`. The caller still calls those two
/// and `zero_gradients`. It cannot be used with `Storage::staged`.
GRADSYNC_API Edge leaf(Reducer& reducer, ParameterId id);

/// Identifies a context. It is unique among all workers of a job, and is never reused.
using ContextId = std::uint64_t;

/// Lets gradients flow across an agent's calls. Every worker that is called in a context must create an engine before
/// its agent starts to serve. The agent keeps the engine, and copies are handles to it. Every method is thread-safe.
class GRADSYNC_API Engine final {
 public:
  explicit Engine(rpc::Agent& agent);
  // Moving an engine copies it, so no handle is ever empty.
  Engine(const Engine&) = default;
  Engine& operator=(const Engine&) = default;
  ~Engine() = default;

  /// Returns this thread's latest `Context` or, in a handler, the context of its call.
  [[nodiscard]] std::optional<ContextId> current() const;
  /// Returns the sum of the context's gradients for a leaf on this worker, ready on the current stream, or nothing if
  /// there are none. Throws `UsageError` if the context has ended or never reached this worker, or if a failed pass has
  /// left its gradients incomplete.
  [[nodiscard]] std::optional<rpc::Tensor> gradient(ContextId context, const Edge& leaf) const;
  /// Returns how many contexts this worker holds.
  [[nodiscard]] std::size_t contexts() const;

 private:
  friend class Context;
  std::shared_ptr<detail::remote::Contexts> contexts_;
};

/// A tensor from which a backward pass starts.
struct Root {
  rpc::Tensor tensor{};
  /// The gradient of `tensor`. Without it the tensor must have one element, whose gradient is 1.
  std::optional<rpc::Tensor> gradient{};
};

struct BackwardOptions {
  /// The limit of the whole pass. The default is the same as for a call.
  std::optional<std::chrono::milliseconds> timeout{};
};

/// While a context lives, it records the calls that its thread makes, and those that their handlers make. If a thread
/// has several, the latest one records. They may end in any order.
class GRADSYNC_API Context final {
 public:
  /// Creates a context, which ends with this object, and soon afterwards on every worker that it has reached.
  explicit Context(const Engine& engine);
  /// Joins a context that this worker holds, to make calls in it from another thread or to run backward in a handler.
  Context(const Engine& engine, ContextId id);

  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] ContextId id() const { return id_; }

 private:
  friend GRADSYNC_API void backward(const Context& context, std::vector<Root> roots, const BackwardOptions& options);

  std::shared_ptr<detail::remote::Contexts> contexts_;
  ContextId id_;
  bool owns_;
  std::shared_ptr<void> entered_;
};

/// Runs every node that the roots depend on, on all workers, and returns when all have finished or have queued their
/// work on their streams. This worker's nodes run on this thread. It may be called again in the same context. The
/// gradients of a tensor with several uses are summed in an order that depends only on the graph.
///
/// Throws `UsageError` for a bad root, and `rpc::CallError` for any later failure on any worker. The context's
/// gradients can then no longer be read, so end the context, and call `cancel` on any Reducer that it feeds.
GRADSYNC_API void backward(const Context& context, std::vector<Root> roots, const BackwardOptions& options = {});

}  // namespace autograd
}  // namespace gradsync
