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
  /// An internal call reaches the library's own handlers only. It is not tracked, and never waits for room.
  bool internal = true;
  DeviceMap map{};
  /// Called once, from any thread, unless `call` throws. It must be quick, and must not throw.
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

/// The calling side of an agent: it sends requests, matches their replies, and keeps their deadlines. Thread-safe.
class Client {
 public:
  struct Status {
    std::uint64_t calls_made = 0;
    /// Of the calls in flight, the one with the latest deadline, or null.
    std::shared_ptr<const Call> last_due{};
    /// When a call last ended.
    Clock::time_point last_active{};
    /// Set once the agent has met an error that it cannot get past.
    std::optional<Fault> failure{};
  };

  Client(const Settings& settings, Marshaller& marshaller, Outbox& outbox, Server& server)
      : settings_(settings), marshaller_(marshaller), outbox_(outbox), server_(server) {}

  void map_devices(int worker, DeviceMap map);
  [[nodiscard]] DeviceMap map_to(int worker) const;
  /// See `CallOptions::timeout`.
  [[nodiscard]] Clock::time_point deadline_for(std::optional<Timeout> timeout) const;
  /// For a call that nothing waits for.
  [[nodiscard]] Clock::time_point default_deadline() const { return Clock::now() + settings_.timeout; }

  /// Throws for a bad argument. Whatever fails later is in the call's reply.
  std::shared_ptr<Call> call(CallSpec spec);
  /// Blocks until the call is done, and no longer than its deadline.
  const Delivery& wait(const Call& call);
  /// Waits likewise, and returns the reply or throws its fault.
  Message get(const Call& call) { return marshaller_.accept(wait(call), call.route); }

  /// Takes a reply, a fault, or the notice that a handler is running.
  void receive(Packet packet);
  void expire_overdue();
  /// Fails the calls to `loss.worker`, and later ones.
  void fail_calls_to(const Fault& departure);
  /// Fails all calls, and later ones.
  void fail_all(const Fault& failure);
  /// Fails all calls, and rejects later ones.
  void close();
  [[nodiscard]] Status status() const;

 private:
  void require_worker(std::string_view what, int worker) const;
  /// Gives the call its id. Returns why it cannot succeed, if that is known already.
  std::optional<Fault> add(const std::shared_ptr<Call>& call);
  void send(Call& call, Packet packet, std::vector<Tensor> tensors);
  void finish(std::uint64_t id, Delivery delivery);
  void expire(const Call& call);
  /// Fails the calls in flight to one worker, or to all.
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
