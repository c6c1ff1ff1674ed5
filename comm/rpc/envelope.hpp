// The messages between agents. A *packet* is an *envelope* (the header), followed by one *payload* for each tensor.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <gradsync/rpc.hpp>

#include "comm/base/deadline.hpp"

namespace gradsync::detail::remote {

using rpc::DeviceMap;
using rpc::Message;
using rpc::Tensor;

/// The protocol version, which workers compare at start-up. Raise it when `Envelope` or an autograd message changes.
inline constexpr int kProtocol = 2;
/// Data up to this size is copied, which is cheaper than sending it separately or from the user's memory.
inline constexpr std::size_t kMaxInlineBytes = std::size_t{64} << 10;
inline constexpr std::size_t kMaxEnvelopeBytes = std::size_t{1} << 20;

/// The error of a failed call, in a form that can be sent to the caller.
struct Fault {
  std::string text{};
  int worker = 0;
  bool timed_out = false;

  [[noreturn]] void raise() const;
  /// Converts the current exception. It blames `worker`, unless it is a `CallError`, which names its own.
  static Fault caught(int worker);
};

/// Identifies the autograd context in which a call was made. Only the `Tracker` interprets it.
struct ContextRef {
  /// 0 if the call was made outside any context.
  std::uint64_t id = 0;
  bool ended = false;
};

/// A tensor's *send id* numbers its autograd send node on the sender. These two values stand for a tensor that needs no
/// gradient, and for one that needs a gradient but was sent outside any open context.
inline constexpr std::uint64_t kNoGradient = 0;
inline constexpr std::uint64_t kUntracked = ~std::uint64_t{0};

struct TensorInfo {
  std::size_t count = 0;
  DType dtype = DType::f32;
  /// The device on the receiving worker.
  Device device{};
  std::vector<std::int64_t> shape{};
  std::uint64_t send_id = kNoGradient;

  [[nodiscard]] std::size_t size_bytes() const { return count * size_of(dtype); }
};

struct Envelope {
  enum class Kind : std::uint8_t {
    request,
    reply,
    fault,
    /// The call's handler has been running for long, so flow control stops counting the request.
    running,
    /// The sender is still busy, so workers that are shutting down should keep waiting.
    heartbeat,
    /// The sender has no call in flight, but has made calls since the last round of termination detection.
    idle_after_calls,
    /// The sender has no call in flight, and has made none since the last round of termination detection.
    still_idle,
    /// The sender has closed its agent without finishing termination detection.
    gone,
  };

  Kind kind = Kind::request;
  /// The id that the caller gave the call.
  std::uint64_t call = 0;
  std::string bytes{};
  std::vector<TensorInfo> tensors{};

  // These fields describe a request.
  std::string handler{};
  /// Whether the handler is one of the library's own.
  bool internal = false;
  int depth = 0;
  /// The time left for a request, or shutdown's timeout in an idle notice. Workers' clocks are never compared.
  std::int64_t left_us = 0;
  DeviceMap map{};
  ContextRef context{};

  Fault fault{};

  /// The size of `bytes` if the transport sends them after the envelope instead of inside it, and otherwise 0.
  std::size_t detached_bytes = 0;
  /// Whether the transport sends a trailer, which tells the callee if the request was read before its deadline.
  bool has_trailer = false;

  /// The size of the bytes and the tensors together.
  [[nodiscard]] std::size_t size_bytes() const;
};

/// A tensor's elements in host memory.
struct Payload {
  void* data = nullptr;
  std::size_t size_bytes = 0;
  std::shared_ptr<void> owner{};
  /// Whether this is the user's own memory, and not a copy.
  bool borrowed = false;
};

/// Calls `action`, which must not throw, when its last owner lets go of it.
struct OnRelease {
  explicit OnRelease(std::function<void()> given = {}) : action(std::move(given)) {}
  ~OnRelease() {
    if (action) action();
  }
  OnRelease(const OnRelease&) = delete;
  OnRelease& operator=(const OnRelease&) = delete;

  std::function<void()> action;
};

struct Packet {
  int peer = 0;
  Envelope envelope{};
  std::vector<Payload> payloads{};

  /// A request's deadline. It is set only on the caller.
  Clock::time_point deadline{};
  /// Each device-to-host copy into a payload holds this until it has finished. Null if there are no such copies.
  std::shared_ptr<OnRelease> on_copied{};
  /// The transport releases this once the packet has been sent.
  std::shared_ptr<OnRelease> on_sent{};
  /// Set if the receiver had to discard the payloads, because memory ran out or the request had timed out.
  std::exception_ptr discarded{};
};

/// Rejects an envelope that exceeds a limit or is inconsistent. Both the sender and the receiver call it.
void validate(const Envelope& envelope);

std::string serialize(const Envelope& envelope);
/// Throws unless `bytes` are a valid envelope.
Envelope deserialize(std::string_view bytes);

}  // namespace gradsync::detail::remote
