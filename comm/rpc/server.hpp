#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>

#include "comm/device/current_stream.hpp"
#include "comm/rpc/handler_threads.hpp"
#include "comm/rpc/marshaller.hpp"
#include "comm/rpc/outbox.hpp"

namespace gradsync::detail::remote {

/// The callee's side of RPC: it runs each request's handler, and answers every request exactly once. Thread-safe.
///
/// The caller's flow control cannot know that a small request has a large reply. So while `max_in_flight_bytes` of
/// replies to a caller are unsent, its further requests wait in a *backlog*, where they occupy no thread.
class Server {
 public:
  /// The request that a thread is serving.
  struct CurrentRequest {
    const Server* server = nullptr;
    Clock::time_point deadline{};
    int depth = 0;
  };

  struct Status {
    /// The latest deadline of the requests that are not yet answered.
    std::optional<Clock::time_point> last_due{};
    /// When a request last arrived.
    Clock::time_point last_active{};
  };

  Server(const Settings& settings, DeviceContexts& devices, Marshaller& marshaller, Outbox& outbox)
      : settings_(settings), devices_(devices), marshaller_(marshaller), outbox_(outbox) {}

  /// Starts the first thread. Every running handler holds `agent`, which owns this server.
  void open(const std::shared_ptr<void>& agent);
  void handle(std::string name, rpc::Handler handler);
  /// Registers a handler that runs in `queue` of the `HandlerThreads`. Its tensors skip `Marshaller::accept`.
  void handle_internal(std::string name, int queue, rpc::Handler handler);
  /// Lets requests run. Until the first call of this they wait, so that none misses its handler's registration.
  void start();
  /// Returns the request that this thread is serving, or null outside this server's handlers.
  [[nodiscard]] const CurrentRequest* current_request() const;

  void receive(Packet packet);
  /// Tells callers which handlers have run for half a second, so that flow control stops counting their requests.
  void report_long_handlers();
  /// Destroys `owners` on a handler thread, where their deleters may block.
  void dispose_of(std::vector<std::shared_ptr<void>> owners);
  /// Drops the handlers and the requests that have not started, and waits briefly for those that have.
  void close();

  [[nodiscard]] Status status() const;
  /// Explains why a request has not been answered, and names the worker at fault, for shutdown's timeout error.
  [[nodiscard]] std::optional<Fault> stall_reason() const;

 private:
  struct Service {
    rpc::Handler handler;
    CurrentStreams streams{};
    Device device{};
    int queue = 0;
  };

  /// A request, from its arrival until it is answered.
  struct Incoming {
    int caller = 0;
    Envelope envelope{};
    Delivery delivery{};
    Clock::time_point deadline{};
    std::shared_ptr<const Service> service{};
  };

  struct Running {
    const Incoming* request = nullptr;
    Clock::time_point since{};
    bool reported = false;
  };

  struct Backlog {
    std::list<std::shared_ptr<Incoming>> requests;
    /// How many requests have been passed to the handler threads and are not yet answered.
    int dispatched = 0;
  };

  struct Caller {
    /// One backlog for each nesting depth, and one under the key -1 for internal requests.
    std::map<int, Backlog> backlogs;
    std::size_t unsent_reply_bytes = 0;
  };

  static int backlog_of(const Envelope& request) { return request.internal ? -1 : request.depth; }

  void add_service(bool internal, std::string name, Service service);
  /// Passes to the handler threads as many of the caller's requests as may start now.
  void dispatch(int caller);
  /// Takes the caller's next request from its backlog, or returns null if none may start.
  std::shared_ptr<Incoming> take_next(int caller);
  void serve(Incoming& request);
  Packet run_handler(Incoming& request);
  /// Builds the error reply for the current exception.
  [[nodiscard]] Packet fault_for(const Incoming& request) const;
  void answer(const Incoming& request, Packet reply);

  static thread_local CurrentRequest this_thread;
  const Settings& settings_;
  DeviceContexts& devices_;
  Marshaller& marshaller_;
  Outbox& outbox_;
  const std::shared_ptr<HandlerThreads> threads_ = std::make_shared<HandlerThreads>(settings_.threads);
  std::weak_ptr<void> agent_;
  std::atomic<bool> started_ = false;

  mutable std::mutex mutex_;
  /// The handlers, keyed by whether they are internal and by name.
  std::map<std::pair<bool, std::string>, std::shared_ptr<const Service>> services_;
  std::map<int, Caller> callers_;
  /// The handlers that are running, oldest first.
  std::list<Running> running_;
  /// The deadlines of all requests that are not yet answered.
  std::multiset<Clock::time_point> deadlines_;
  Clock::time_point last_active_{};
  bool closed_ = false;
};

}  // namespace gradsync::detail::remote
