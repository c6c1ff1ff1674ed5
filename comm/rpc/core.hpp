// An agent. Whoever makes a call or has run a handler sends the packet itself. The *progress thread* does all
// receiving, and sends the packets that had to wait for a device. It runs no handler, so it always keeps the deadlines.
#pragma once

#include <atomic>
#include <condition_variable>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "comm/rpc/farewell.hpp"
#include "comm/rpc/handler_threads.hpp"
#include "comm/rpc/site.hpp"
#include "comm/rpc/tracker.hpp"
#include "comm/rpc/wire.hpp"
#include "comm/streams.hpp"

namespace gradsync::detail::remote {

/// A message that has arrived. Its tensors are still on the sites' own streams, and have no edges.
struct Delivery {
  Message message{};
  std::vector<std::uint64_t> origins{};
  /// In place of the message.
  std::optional<Fault> fault{};
};

/// What to call.
struct Order {
  int worker = 0;
  std::string handler{};
  Message request{};
  Clock::time_point deadline{};
  /// An internal call reaches the library's own handlers only, and is not tracked.
  bool internal = true;
  DeviceMap map{};
  /// Called once, from any thread, unless the call is refused. It must be quick, and must not throw.
  std::function<void(const Delivery&)> on_done{};
};

struct Call {
  std::uint64_t id = 0;
  std::string handler{};
  Route route{};
  Clock::time_point made{};
  Clock::time_point deadline{};
  std::function<void(const Delivery&)> on_done{};
  std::promise<Delivery> promise{};
  std::shared_future<Delivery> reply = promise.get_future();
};

class Core : public std::enable_shared_from_this<Core> {
 public:
  struct Settings {
    int rank = 0;
    /// By rank.
    std::vector<std::string> names{};
    Timeout timeout{};
    int threads = 1;
  };

  /// The lane of internal handlers that never wait for another call. A user's handler runs in the lane of its depth.
  static constexpr int kQuickLane = -2;
  static constexpr int kDisposalLane = -3;

  /// Starts the progress thread, which holds the core until `shut_down` or `walk_out`.
  static std::shared_ptr<Core> open(std::unique_ptr<Wire> wire, Settings settings);
  Core(std::unique_ptr<Wire> wire, Settings settings);

  [[nodiscard]] int rank() const { return settings_.rank; }
  [[nodiscard]] const std::vector<std::string>& names() const { return settings_.names; }
  /// `worker "name" (rank 2)`, or `rank 2`.
  [[nodiscard]] std::string name(int worker) const;
  Sites& sites() { return sites_; }
  /// Once. The core keeps it for as long as it lives.
  void attach(std::unique_ptr<Tracker> tracker);

  // core_calling.cpp

  void map_devices(int worker, DeviceMap map);
  [[nodiscard]] DeviceMap map_to(int worker) const;
  /// See `CallOptions::timeout`.
  [[nodiscard]] Clock::time_point deadline_for(std::optional<Timeout> timeout) const;
  /// For a call that nothing waits for.
  [[nodiscard]] Clock::time_point default_deadline() const { return Clock::now() + settings_.timeout; }
  std::shared_ptr<Call> call(Order order);
  /// Blocks until the call is done, and no longer than its deadline.
  const Delivery& wait(const Call& call);
  /// Makes a delivery's tensors the user's: ready on the current streams, and with their edges. Throws its fault.
  Message accept(Delivery delivery, const Route& route);

  // core_serving.cpp

  void handle(std::string name, rpc::Handler handler);
  /// Its tensors are left as they are in a `Delivery`.
  void handle_internal(std::string name, int lane, rpc::Handler handler);
  void start();

  // core_ending.cpp

  void shut_down(std::optional<Timeout> timeout = {});
  /// Logs what that would throw.
  void shut_down_quietly() noexcept;
  /// Closes without the other workers.
  void walk_out(const std::string& reason);

 private:
  struct Service {
    rpc::Handler handler;
    CurrentStreams streams{};
    Device device{};
    int lane = 0;
  };

  /// A request, from its arrival until its handler has ended.
  struct Visit {
    int caller = 0;
    /// Without its bytes, which are in the delivery.
    Envelope envelope{};
    Delivery delivery{};
    Clock::time_point deadline{};
  };

  /// The request that this thread is serving.
  struct Serving {
    const Core* core = nullptr;
    Clock::time_point deadline{};
    int depth = 0;
  };
  static Serving& serving();

  // core.cpp
  void require_worker(std::string_view call, int worker) const;
  /// Needs the lock.
  void require_open() const;
  /// Puts `message` into the packet. `map` leads to its peer.
  void load(Packet& packet, Message message, const DeviceMap& map, Scope scope);
  Delivery unload(Packet& packet);
  void send(Packet packet);
  void make_progress();
  /// Returns whether anything happened.
  bool turn();
  void take(Packet packet);
  void fail(const Fault& fault);

  // core_calling.cpp
  void finish(std::uint64_t id, Delivery delivery);
  void expire(const Call& call);
  /// Those that are in flight and `chosen`.
  std::vector<std::shared_ptr<Call>> calls_where(const std::function<bool(const Call&)>& chosen) const;

  // core_serving.cpp
  void add_service(bool internal, std::string name, Service service);
  void admit(Visit visit);
  void serve(Visit& visit, const Service* service);
  Packet answer(Visit& visit, const Service* service);

  // core_ending.cpp
  void hear(int peer, const Envelope& notice);
  void announce(Envelope::Kind kind, const std::string& reason = {});
  /// Needs the lock.
  [[nodiscard]] Clock::time_point busy_until() const;
  /// Likewise.
  [[noreturn]] void time_out() const;
  /// Tells the workers that are waiting in `shut_down` that this one is still at work, if it is.
  void reassure();
  void wait_for_all();
  void close(bool clean);

  const Settings settings_;
  const std::unique_ptr<Wire> wire_;
  Sites sites_;
  HandlerThreads threads_;
  std::unique_ptr<Tracker> own_tracker_;
  std::atomic<Tracker*> tracker_ = nullptr;

  mutable std::mutex mutex_;
  /// By whether they are internal, and by name.
  std::map<std::pair<bool, std::string>, std::shared_ptr<const Service>> services_;
  std::map<int, DeviceMap> maps_;
  std::map<std::uint64_t, std::shared_ptr<Call>> calls_;
  std::uint64_t calls_made_ = 0;
  /// Packets that wait for a device to fill their parts.
  std::list<Packet> staged_;
  std::atomic<bool> started_ = false;
  /// Requests that came before the start.
  std::vector<Visit> early_;
  /// The requests that have come and are not yet answered: their deadlines, and their handlers' names.
  std::multimap<Clock::time_point, std::string> unanswered_;
  /// When a request last came, or a call ended.
  Clock::time_point last_active_{};
  /// When another worker last said that it is at work, or a round of the farewell began.
  Clock::time_point last_reassured_{};
  Clock::time_point last_reassuring_{};
  Timeout shutdown_timeout_{};
  /// This worker has said so in this round.
  bool said_quiet_ = false;
  Farewell farewell_;
  /// A call has been given up on, so a packet may still be on its way.
  bool has_strays_ = false;
  /// Once the progress thread has met an error that it cannot get past.
  std::optional<Fault> failure_;
  bool ending_ = false;
  bool closed_ = false;

  std::condition_variable nudge_;
  bool nudged_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread progress_;
};

struct Access {
  static rpc::Agent agent(std::shared_ptr<Core> core) { return rpc::Agent(std::move(core)); }
  static std::shared_ptr<Core> core(const rpc::Agent& agent) { return agent.core().shared_from_this(); }
};

}  // namespace gradsync::detail::remote
