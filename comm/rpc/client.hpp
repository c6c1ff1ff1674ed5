#pragma once

#include <future>
#include <map>
#include <mutex>
#include <set>

#include "comm/rpc/flow_control.hpp"
#include "comm/rpc/server.hpp"

namespace gradsync::detail::remote {

struct CallSpec {
  int worker = 0;
  std::string handler{};
  Message request{};
  Clock::time_point deadline{};
  /// An internal call can reach only the library's own handlers. It bypasses autograd and flow control.
  bool internal = true;
  DeviceMap map{};
  /// Runs once when the call ends, on any thread, unless `Client::call` throws. It must be quick and must not throw.
  std::function<void(const Delivery&)> on_done{};
};

struct Call {
  std::uint64_t id = 0;
  std::string handler{};
  Route route{};
  Clock::time_point made{};
  Clock::time_point deadline{};
  std::function<void(const Delivery&)> on_done{};
  std::atomic<bool> waits_for_room = false;
  mutable std::once_flag expiry{};
  std::promise<Delivery> promise{};
  std::shared_future<Delivery> reply = promise.get_future();

  [[nodiscard]] bool done() const { return reply.wait_for(Timeout(0)) == std::future_status::ready; }
};

/// The caller's side of RPC: it sends requests, matches replies to them, and enforces their deadlines. Thread-safe.
class Client {
 public:
  struct Status {
    std::uint64_t calls_made = 0;
    /// The call in flight that has the latest deadline, or null if none is in flight.
    std::shared_ptr<const Call> last_due{};
    /// When a call last ended.
    Clock::time_point last_active{};
    /// Set once the progress thread has stopped with an error.
    std::optional<Fault> failure{};
  };

  Client(const Settings& settings, Marshaller& marshaller, Outbox& outbox, Server& server)
      : settings_(settings), marshaller_(marshaller), outbox_(outbox), server_(server) {}

  void map_devices(int worker, DeviceMap map);
  [[nodiscard]] DeviceMap map_to(int worker) const;
  /// Returns a new call's deadline. Inside a handler, the default is a little before the handler's own deadline.
  [[nodiscard]] Clock::time_point deadline_for(std::optional<Timeout> timeout) const;
  /// Returns the deadline for a call whose reply nobody waits for.
  [[nodiscard]] Clock::time_point default_deadline() const { return Clock::now() + settings_.timeout; }

  /// Starts a call. It throws only for a bad argument or a closed agent; later failures arrive as the reply's fault.
  std::shared_ptr<Call> call(CallSpec spec);
  /// Blocks until the call is done, and no longer than its deadline.
  const Delivery& wait(const Call& call);
  /// Waits for the call, and returns its reply or throws its fault.
  Message get(const Call& call) { return marshaller_.accept(wait(call), call.route); }

  /// Handles an incoming reply, fault, or notice that a handler has been running for long.
  void receive(Packet packet);
  void expire_overdue();
  /// Fails the current and future calls to `departure.worker`, which has left.
  void fail_calls_to(const Fault& departure);
  /// Fails all current and future calls with `failure`.
  void fail_all(const Fault& failure);
  /// Fails all current calls, and makes future ones throw `UsageError`.
  void close();
  [[nodiscard]] Status status() const;

 private:
  void require_worker(std::string_view what, int worker) const;
  /// Registers the call and gives it an id. Returns a fault if the agent has failed or the callee has left.
  std::optional<Fault> add(const std::shared_ptr<Call>& call);
  void send(Call& call, Packet packet, std::vector<Tensor> tensors);
  void finish(std::uint64_t id, Delivery delivery);
  void expire(const Call& call);
  /// Releases `lock`, and fails the calls in flight to `worker` or, by default, to all workers.
  void abort_calls(std::unique_lock<std::mutex> lock, const Fault& fault, std::optional<int> worker = {});

  const Settings& settings_;
  Marshaller& marshaller_;
  Outbox& outbox_;
  Server& server_;
  FlowControl flow_control_{settings_.max_in_flight_bytes};

  mutable std::mutex mutex_;
  std::map<int, DeviceMap> maps_;
  std::map<std::uint64_t, std::shared_ptr<Call>> calls_;
  /// The deadline and the id of each of `calls_`.
  std::set<std::pair<Clock::time_point, std::uint64_t>> deadlines_;
  std::uint64_t calls_made_ = 0;
  Clock::time_point last_active_{};
  std::map<int, Fault> departures_;
  std::optional<Fault> failure_;
  bool closed_ = false;
};

}  // namespace gradsync::detail::remote
