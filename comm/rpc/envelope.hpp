// What travels between agents. A *packet* is an envelope, followed by the elements of each tensor that it describes.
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

/// Workers compare it at start-up. It changes with anything here, or in the messages of reducer/autograd/.
inline constexpr int kProtocol = 2;
/// Up to this size, copying is cheaper than what it saves.
inline constexpr std::size_t kMaxInlineBytes = std::size_t{64} << 10;
inline constexpr std::size_t kMaxEnvelopeBytes = std::size_t{1} << 20;

/// Why a call has failed.
struct Fault {
  std::string text{};
  int worker = 0;
  bool timed_out = false;

  [[noreturn]] void raise() const;
  /// Of the exception that is being handled, which is `worker`'s doing unless it is a `CallError`.
  static Fault caught(int worker);
};

/// The context that a call was made in. Only the `Tracker` knows what that means.
struct ContextRef {
  /// 0 for none.
  std::uint64_t id = 0;
  bool ended = false;
};

/// A tensor's *origin* is the tracker's number for it on the worker that sent it, or one of these.
inline constexpr std::uint64_t kNoGradient = 0;
inline constexpr std::uint64_t kUntracked = ~std::uint64_t{0};

struct TensorInfo {
  std::size_t count = 0;
  DType dtype = DType::f32;
  /// On the worker that receives it.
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
    /// The call's handler has run for long, so the request leaves its window.
    running,
    /// The sender is still at work.
    heartbeat,
    /// The sender has nothing in flight, and has made calls since it last said so.
    idle_after_calls,
    /// The sender has nothing in flight, and has made no calls since it last said so.
    still_idle,
    /// The sender has closed.
    gone,
  };

  Kind kind = Kind::request;
  /// The caller's number for the call.
  std::uint64_t call = 0;
  std::string bytes{};
  std::vector<TensorInfo> tensors{};

  // Of a request.
  std::string handler{};
  /// For a handler of the library's own.
  bool internal = false;
  int depth = 0;
  /// Until the sender's deadline, in a notice too. The workers' clocks are never compared.
  std::int64_t left_us = 0;
  DeviceMap map{};
  ContextRef context{};

  Fault fault{};

  /// The wire sets this if it sends `bytes` after the envelope, and not in it.
  std::size_t detached_bytes = 0;
  /// The wire sets this if it sends a trailer.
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

  /// A request's deadline, on the caller.
  Clock::time_point deadline{};
  /// Each copy from a device into a part holds this until it is done. Null if there are none.
  std::shared_ptr<OnRelease> on_copied{};
  /// The wire holds this until the packet has left.
  std::shared_ptr<OnRelease> on_sent{};
  /// Why only the envelope could be received.
  std::exception_ptr discarded{};
};

/// Rejects an envelope that is past a limit or contradicts itself. Both ends call it.
void validate(const Envelope& envelope);

std::string serialize(const Envelope& envelope);
/// Throws unless `bytes` are a valid envelope.
Envelope deserialize(std::string_view bytes);

}  // namespace gradsync::detail::remote
