// Remote procedure calls (RPC) that carry bytes and tensors. <gradsync/rpc_mpi.hpp> creates the agent.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/buffer.hpp>
#include <gradsync/config.hpp>
#include <gradsync/error.hpp>
#include <gradsync/process_group.hpp>
#include <gradsync/stream.hpp>

namespace gradsync {

namespace detail::remote {
class Core;
struct Access;
struct Call;
}  // namespace detail::remote

namespace autograd {

class Node;

/// Refers to one output of a node of <gradsync/autograd.hpp>. An edge without a node asks for no gradient.
struct Edge {
  std::shared_ptr<Node> node{};
  std::size_t output = 0;
};

}  // namespace autograd

namespace rpc {

inline constexpr std::size_t kMostBytes = std::size_t{16} << 20;  ///< The most `Message::bytes` in a request or reply.
inline constexpr std::size_t kMostTensors = 4096;                 ///< The most tensors in one.
inline constexpr std::size_t kMostTensorBytes = std::size_t{4} << 30;  ///< The most bytes of all its tensors together.
inline constexpr std::size_t kMostDimensions = 16;                     ///< The most dimensions of a tensor.
inline constexpr std::size_t kMostNameBytes = 128;                     ///< The longest name of a worker or a handler.
inline constexpr int kMostDepth = 128;                                 ///< How deep calls may be nested.

/// A tensor in a request or a reply. Copies share the elements.
struct Tensor {
  Buffer buffer{};
  /// Keeps the elements alive for as long as they are needed; they must not change until the call is done. Without an
  /// owner, the elements are copied when sent (on a device, in stream order), so the memory can be reused at once.
  std::shared_ptr<void> owner{};
  /// The shape is only passed on. Unless it is empty, its product must be the buffer's count.
  std::vector<std::int64_t> shape{};
  /// The stream on which device elements are ready, if not the current one. Tensors from gradsync always have it.
  std::optional<Stream> stream{};
  autograd::Edge edge{};  ///< Says where the tensor's gradient goes.
};

/// The contents of a request or a reply.
struct Message {
  std::string bytes{};
  std::vector<Tensor> tensors{};
};

struct Request : Message {
  int caller = 0;  ///< The rank of the worker that made the call.
};

/// Serves a request on one of the agent's threads, possibly in parallel with itself. Its exceptions go back to the
/// caller. The reply's tensors are read after it has returned and released its locks, so it must return a copy of
/// anything that other threads write to. If `AgentOptions::threads` is 1, the agent copies tensors with shared owners.
using Handler = std::function<Message(Request)>;

/// A tensor on the caller's `from` arrives on the callee's `to`. Replies and gradients travel the other way.
struct DevicePair {
  Device from{};
  Device to{};
};

/// A list of device pairs. The host is mapped to the host unless a pair mentions it.
using DeviceMap = std::vector<DevicePair>;

/// A call or a backward pass has failed. The agent can still be used.
class GRADSYNC_API CallError : public Error {
 public:
  CallError(const std::string& message, int worker);

  /// Returns the worker that threw or did not answer, however many calls away, or -1 if that is not known.
  [[nodiscard]] int worker() const noexcept;

 private:
  int worker_;
};

/// A call has reached its deadline. A handler that had started is not stopped, and its reply is dropped.
class GRADSYNC_API CallTimeout : public CallError {
 public:
  using CallError::CallError;
};

struct AgentOptions {
  /// The worker's name, for error messages and `Agent::find`. Unless it is empty, it must be unique.
  std::string name{};
  /// The limit of the rendezvous, and the default limit of each call, each backward pass and shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  /// How many handlers run at once at each depth of nesting. Counting by depth keeps waiting handlers from starving the
  /// calls that they wait for. Threads are started as they are needed.
  int threads = 16;
  /// A call waits while this many bytes of requests to the same worker, at the same depth, are unanswered. A request
  /// counts as at least 4 KiB, until its handler has run for half a second. A caller's next handlers likewise wait
  /// while this many bytes of replies to it are unsent. Below the bound, a message of any size is sent.
  std::size_t max_in_flight_bytes = std::size_t{64} << 20;
};

struct CallOptions {
  /// The default is the agent's timeout. In a handler, it is a little less than the time left for the handler's call.
  std::optional<std::chrono::milliseconds> timeout{};
};

struct ShutdownOptions {
  std::optional<std::chrono::milliseconds> timeout{};  ///< The default is the agent's timeout.
};

/// A handle to a call that has been made. Dropping the handle does not cancel the call.
class GRADSYNC_API Future {
 public:
  // Moving a future copies it, so no handle is ever empty.
  Future(const Future&) = default;
  Future& operator=(const Future&) = default;
  ~Future() = default;

  /// Returns whether `get` would return or throw at once.
  [[nodiscard]] bool done() const;
  /// Waits for the reply, or throws `CallError`. The reply's device tensors are ready on the current streams.
  Message get() const;

 private:
  friend class Agent;
  Future(std::shared_ptr<detail::remote::Core> core, std::shared_ptr<detail::remote::Call> call);

  std::shared_ptr<detail::remote::Core> core_;
  std::shared_ptr<detail::remote::Call> call_;
};

/// This process's RPC endpoint. Workers are numbered by their ranks in the communicator. Every method is thread-safe,
/// and throws `UsageError` for a bad argument. Calls may run in any order. In a forked child, every method throws
/// `UsageError` and the destructor does nothing.
///
/// Handlers run until the agent has ended, so declare what they refer to, including streams, before the agent. Capture
/// by value anything that must be created after it, such as its tensors and its `autograd::Engine`.
class GRADSYNC_API Agent final {
 public:
  /// Shuts down, as `MPI_Finalize` also does, and logs any failure. If an exception destroys the agent, it tells the
  /// other workers that it is gone, and waits only briefly for its running handlers.
  ~Agent();

  Agent(Agent&& other) noexcept;
  Agent& operator=(Agent&& other) = delete;

  [[nodiscard]] int rank() const;                       ///< Returns this worker's rank.
  [[nodiscard]] int size() const;                       ///< Returns the number of workers.
  [[nodiscard]] int find(std::string_view name) const;  ///< Returns the rank of the worker with that name.

  /// Registers a handler. It will run with the CUDA device and the streams that are current now, and its device tensors
  /// will be ready on those streams.
  void handle(std::string name, Handler handler);
  /// Sets the device map for later calls to `worker`. A device may appear once on each side, so the map is reversible.
  void map_devices(int worker, DeviceMap map);
  /// Starts serving. Requests wait for this, for this worker's first call, or for its `shutdown`.
  void start();

  /// Calls `handler` on `worker` and waits for the reply, or throws `CallError`. A worker may call itself.
  Message call(int worker, std::string_view handler, Message request = {}, const CallOptions& options = {}) const;
  /// Starts a call, and blocks only while `max_in_flight_bytes` are in flight to that worker. That wait counts towards
  /// the timeout; if the time runs out, the future throws `CallTimeout`.
  Future call_async(int worker, std::string_view handler, Message request = {}, const CallOptions& options = {}) const;

  /// Returns uninitialised memory from the agent's pool, for use on the current stream. It goes back to the pool once
  /// its last owner is gone and that stream has finished its earlier work.
  [[nodiscard]] Tensor allocate(std::size_t count, DType dtype = DType::f32, Device device = {}) const;

  /// Serves requests until all workers have called `shutdown` and no call is in flight. The timeout counts from the
  /// last call that involved an unfinished worker, and does not cut short calls that are within their own limit. Throws
  /// `GroupError` naming the workers that did not arrive or finish. The agent is closed either way, but a handler that
  /// is still running then is not waited for.
  void shutdown(const ShutdownOptions& options = {});

 private:
  friend detail::remote::Access;
  explicit Agent(std::shared_ptr<detail::remote::Core> core);
  [[nodiscard]] detail::remote::Core& core() const;

  std::shared_ptr<detail::remote::Core> core_;
};

}  // namespace rpc
}  // namespace gradsync
