// Calls between workers, which carry bytes and tensors. An agent is made by the factory in <gradsync/rpc_mpi.hpp>.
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

/// One output of a node of <gradsync/autograd.hpp>. Without a node, no gradient is wanted.
struct Edge {
  std::shared_ptr<Node> node{};
  std::size_t output = 0;
};

}  // namespace autograd

namespace rpc {

// The limits of one request or reply.

inline constexpr std::size_t kMostBytes = std::size_t{16} << 20;
inline constexpr std::size_t kMostTensors = 4096;
/// Of all its tensors together.
inline constexpr std::size_t kMostTensorBytes = std::size_t{4} << 30;
inline constexpr std::size_t kMostDimensions = 16;
/// Of a worker's or a handler's name.
inline constexpr std::size_t kMostNameBytes = 128;
/// How many calls may be nested in each other.
inline constexpr int kMostDepth = 128;

/// Copies share the elements.
struct Tensor {
  Buffer buffer{};
  /// Keeps the elements alive, and is held for as long as they are needed; they must not change until the call is done.
  /// Without an owner they are copied when they are sent (on a device, in their stream's order), and are free at once.
  std::shared_ptr<void> owner{};
  /// Only passed on. Unless it is empty, its product is the buffer's count.
  std::vector<std::int64_t> shape{};
  /// On a device: the stream on which the elements are ready, if not the current one. Set in every tensor from here.
  std::optional<Stream> stream{};
  /// Where its gradient goes.
  autograd::Edge edge{};
};

struct Message {
  std::string bytes{};
  std::vector<Tensor> tensors{};
};

struct Request : Message {
  int caller = 0;
};

/// Runs on a thread of the agent's, possibly beside other calls of itself. What it throws goes back to the caller.
/// The reply's tensors are read after the return, and so outside any lock of the handler's: it returns a copy of what
/// other threads write to. With `AgentOptions::threads` of 1, the agent copies those whose owner is shared.
using Handler = std::function<Message(Request)>;

/// A tensor on the caller's `from` arrives on the callee's `to`, and the other way round in the reply and in backward.
struct DevicePair {
  Device from{};
  Device to{};
};

/// The host is mapped to the host unless a pair mentions it.
using DeviceMap = std::vector<DevicePair>;

/// A call or a backward pass has failed. The agent can still be used.
class GRADSYNC_API CallError : public Error {
 public:
  CallError(const std::string& message, int worker);

  /// Where it began: the worker that threw or did not answer, however many calls away. It is -1 if that is not known.
  [[nodiscard]] int worker() const noexcept;

 private:
  int worker_;
};

/// A `CallError` because the deadline passed. A handler that had started is not stopped, and its reply is dropped.
class GRADSYNC_API CallTimeout : public CallError {
 public:
  using CallError::CallError;
};

struct AgentOptions {
  /// For messages and for `Agent::find`. No two workers may have the same one, unless it is empty.
  std::string name{};
  /// The limit of start-up, of each call and backward pass that has none of its own, and of shutdown.
  std::chrono::milliseconds timeout = kDefaultTimeout;
  /// How many handlers run at once at each depth of nesting, so that those which wait never starve a call back.
  /// Threads are started as they are needed.
  int threads = 16;
  /// A call waits while this many bytes of requests to the same worker, at the same depth of nesting, are unanswered.
  /// Each counts for at least 4 KiB, and stops counting once its handler has run for half a second. A caller's next
  /// handlers likewise wait while this many bytes of replies to it have yet to leave. A larger message still goes.
  std::size_t max_in_flight_bytes = std::size_t{64} << 20;
};

struct CallOptions {
  /// The default is the agent's; in a handler, it is a little less than what is left of that handler's own call.
  std::optional<std::chrono::milliseconds> timeout{};
};

struct ShutdownOptions {
  /// The default is the agent's.
  std::optional<std::chrono::milliseconds> timeout{};
};

/// A call that has been made. Dropping the handle does not cancel it.
class GRADSYNC_API Future {
 public:
  // Moving copies, so that no handle is ever empty.
  Future(const Future&) = default;
  Future& operator=(const Future&) = default;
  ~Future() = default;

  /// Whether `get` would return or throw at once.
  [[nodiscard]] bool done() const;
  /// Blocks for the reply, or throws `CallError`. Its device tensors are ready on the current streams.
  Message get() const;

 private:
  friend class Agent;
  Future(std::shared_ptr<detail::remote::Core> core, std::shared_ptr<detail::remote::Call> call);

  std::shared_ptr<detail::remote::Core> core_;
  std::shared_ptr<detail::remote::Call> call_;
};

/// This process's end of the calls between workers, which are numbered as the ranks of the communicator. Every method
/// is thread-safe, and throws `UsageError` for a bad argument. Calls are not ordered among each other. In a forked
/// child every method throws `UsageError`, and the destructor does nothing.
///
/// Handlers run until the agent has ended. So declare what they refer to, streams included, before the agent, and let
/// them capture by value what can only come after it, such as its tensors and its `autograd::Engine`.
class GRADSYNC_API Agent final {
 public:
  /// Shuts down, as `MPI_Finalize` does too, and logs a failure of that. If an exception is what destroys it, it tells
  /// the other workers that it is gone and waits only briefly, for its running handlers.
  ~Agent();
  Agent(Agent&& other) noexcept;
  Agent& operator=(Agent&& other) = delete;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  /// The worker with that name.
  [[nodiscard]] int find(std::string_view name) const;

  /// The handler will run with the CUDA device and the streams that are current now, and gets its device tensors ready
  /// on those streams.
  void handle(std::string name, Handler handler);
  /// Sets the map for later calls to `worker`. Each device may appear once on each side, so that it can be reversed.
  void map_devices(int worker, DeviceMap map);
  /// Says that the handlers are in place. Requests wait for this, or for this worker's first call or its `shutdown`.
  void start();

  /// Blocks for the reply, or throws `CallError`. A worker may call itself.
  Message call(int worker, std::string_view handler, Message request = {}, const CallOptions& options = {}) const;
  /// Blocks only while `max_in_flight_bytes` are in flight to that worker. That wait counts towards the timeout, and
  /// the future reports it if it runs out.
  Future call_async(int worker, std::string_view handler, Message request = {}, const CallOptions& options = {}) const;

  /// Memory from the agent's pool, not zeroed, for use on the current stream. It goes back once its last owner is gone
  /// and that stream has passed.
  [[nodiscard]] Tensor allocate(std::size_t count, DType dtype = DType::f32, Device device = {}) const;

  /// Collective. Serves requests until all workers have called it and no call is in flight. Its timeout counts from the
  /// last call that an unfinished worker was part of, and spares calls that are within their own. Throws `GroupError`
  /// naming the workers that did not come or finish; the agent is closed either way, but a handler that is still
  /// running then is left behind.
  void shutdown(const ShutdownOptions& options = {});

 private:
  friend detail::remote::Access;
  explicit Agent(std::shared_ptr<detail::remote::Core> core);
  [[nodiscard]] detail::remote::Core& core() const;

  std::shared_ptr<detail::remote::Core> core_;
};

}  // namespace rpc
}  // namespace gradsync
