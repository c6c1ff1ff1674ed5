// A backward pass that crosses the calls of <gradsync/rpc.hpp>. The framework describes its own operations as nodes.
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

/// An absent gradient stands for zeros. The others have a floating-point type and an owner, and may share their
/// elements with other gradients, so they are never written to.
using Gradients = std::vector<std::optional<rpc::Tensor>>;

struct NodeOptions {
  /// Where the operation ran.
  Device device{};
  std::size_t outputs = 1;
  /// The stream that it ran on, if not the current one.
  std::optional<Stream> stream{};
};

/// One operation of the forward pass, or a whole stage that has a backward pass of its own.
class GRADSYNC_API Node {
 public:
  /// `name` is for messages. `inputs` are the edges of the operation's arguments.
  Node(std::string name, std::vector<Edge> inputs, const NodeOptions& options = {});
  virtual ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Takes a gradient for each output and returns one for each input. A pass calls it once, with the sums over all
  /// uses, and not at all if every gradient is absent. The pass's context and the node's device and stream are current,
  /// and the gradients are ready on the current streams. It may run on a thread of the agent's, and beside the nodes of
  /// other passes.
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

/// The edge of a parameter. Each context keeps its own gradient for it, summed on the stream that is current now.
GRADSYNC_API Edge leaf(std::string name, Device device = {});

/// The edge of a Reducer's parameter, which is the same at every call. As soon as a pass has the gradient, it is added
/// to `reducer.gradient(id)`, on the stream that was current at the first call, and the hook fires. So
/// `Parameter::hooks` is the number of calls of `backward` between the Reducer's `begin` and `finish`. Those two and
/// `zero_gradients` stay the caller's. Not with `staged`.
GRADSYNC_API Edge leaf(Reducer& reducer, ParameterId id);

/// No two contexts of an agent's workers ever have the same.
using ContextId = std::uint64_t;

/// Lets gradients flow across an agent's calls. Every worker that is called in a context needs one, made before its
/// agent starts to serve. The agent keeps it; copies are handles to it. Every method is thread-safe.
class GRADSYNC_API Engine final {
 public:
  explicit Engine(rpc::Agent& agent);
  // Moving copies, so that no handle is ever empty.
  Engine(const Engine&) = default;
  Engine& operator=(const Engine&) = default;
  ~Engine() = default;

  /// That of this thread's latest `Context`, or in a handler that of its call.
  [[nodiscard]] std::optional<ContextId> current() const;
  /// The sum of what the context's passes gave to a leaf on this worker, ready on the current stream, or nothing if
  /// they gave it none. Throws `UsageError` if the context has ended or has not been here, or if a
  /// failed pass has left its gradients incomplete.
  [[nodiscard]] std::optional<rpc::Tensor> gradient(ContextId context, const Edge& leaf) const;
  /// How many contexts this worker holds.
  [[nodiscard]] std::size_t contexts() const;

 private:
  friend class Context;
  std::shared_ptr<detail::remote::Contexts> contexts_;
};

/// Where a backward pass starts.
struct Root {
  rpc::Tensor tensor{};
  /// Without it the tensor must have one element, whose gradient is 1.
  std::optional<rpc::Tensor> gradient{};
};

struct BackwardOptions {
  /// For the whole pass. The default is as for a call.
  std::optional<std::chrono::milliseconds> timeout{};
};

/// While it lives, the calls that its thread makes are recorded in it, as are those that their handlers make. Of
/// several on one thread the latest counts; they may end in any order.
class GRADSYNC_API Context final {
 public:
  /// A new context, which ends with this object, and soon afterwards on every worker that it has reached.
  explicit Context(const Engine& engine);
  /// Joins one that this worker holds, to make calls in it from another thread, or to start backward in a handler.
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

/// Runs every node that the roots depend on, on all workers, and returns when all have finished (on a device: have put
/// their work on its streams). This worker's nodes run on this thread. It may be called again in the same context.
/// The gradients of a tensor that is used several times are summed in an order that depends on the graph alone.
///
/// Throws `UsageError` for a bad root, and `rpc::CallError` for whatever fails later, on any worker. The
/// context's gradients can then no longer be read, so end it, and cancel the window of any Reducer that it feeds.
GRADSYNC_API void backward(const Context& context, std::vector<Root> roots, const BackwardOptions& options = {});

}  // namespace autograd
}  // namespace gradsync
