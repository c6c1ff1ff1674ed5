// What travels between agents. A *packet* is an envelope, followed by the elements of each tensor that it describes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <gradsync/rpc.hpp>

namespace gradsync::detail::remote {

using rpc::DeviceMap;
using rpc::Message;
using rpc::Tensor;

/// Workers compare it at start-up. It changes with anything here, or in the messages of reducer/autograd/.
inline constexpr int kProtocol = 1;
inline constexpr std::size_t kMostEnvelopeBytes = rpc::kMostBytes + (std::size_t{1} << 20);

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
struct Scope {
  /// 0 for none.
  std::uint64_t id = 0;
  bool ended = false;
};

/// A tensor's *origin* is the tracker's number for it on the worker that sent it, or one of these.
inline constexpr std::uint64_t kNoGradient = 0;
inline constexpr std::uint64_t kUntracked = ~std::uint64_t{0};

struct Description {
  std::size_t count = 0;
  DType dtype = DType::f32;
  /// On the worker that receives it.
  Device device{};
  std::vector<std::int64_t> shape{};
  std::uint64_t origin = kNoGradient;

  [[nodiscard]] std::size_t size_bytes() const { return count * size_of(dtype); }
};

struct Envelope {
  /// The last four are for the `Farewell`. They say that a worker is at work; that it has nothing in flight, with or
  /// without having made calls since it last said so; and that it has closed.
  enum class Kind : std::uint8_t { request, reply, fault, at_work, quiet_again, quiet_still, gone };

  Kind kind = Kind::request;
  /// The caller's number for the call.
  std::uint64_t call = 0;
  std::string bytes{};
  std::vector<Description> tensors{};

  // Of a request.
  std::string handler{};
  /// For a handler of the library's own.
  bool internal = false;
  int depth = 0;
  /// Until the sender's deadline, in a notice too. The workers' clocks are never compared.
  std::int64_t left_us = 0;
  DeviceMap map{};
  Scope scope{};

  Fault fault{};
};

/// A tensor's elements in host memory.
struct Part {
  void* data = nullptr;
  std::size_t size_bytes = 0;
  std::shared_ptr<void> owner{};
  /// Expires when the elements are there.
  std::weak_ptr<void> filling{};
};

struct Packet {
  int peer = 0;
  Envelope envelope{};
  std::vector<Part> parts{};
};

/// Refuses an envelope that is past a limit or contradicts itself. Both ends call it.
void validate(const Envelope& envelope);

std::string seal(const Envelope& envelope);
/// Throws unless `bytes` are a valid envelope.
Envelope unseal(std::string_view bytes);

}  // namespace gradsync::detail::remote
