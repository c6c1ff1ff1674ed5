#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "comm/base/clock.hpp"
#include "comm/host/ucx/library.hpp"

namespace gradsync::detail::ucx {

/// One message that has been started.
struct Request {
  /// UCX's handle, which is null once the message has ended.
  void* handle = nullptr;
  ucs_status_t status = UCS_OK;
  bool incoming = false;
  std::size_t received_bytes = 0;
};

/// A rank's UCX worker, and its connections to the other ranks, each made at its first send. A group shares them with
/// its Reducers and its splits. Thread-safe.
///
/// UCX makes progress only inside its calls, and may still owe a peer an acknowledgement, or the end of a message, when
/// all of this rank's requests are complete. So a thread makes those calls whenever no one else has for a moment.
class Endpoints : public std::enable_shared_from_this<Endpoints> {
 public:
  /// If they are disposable, `abandon` destroys the worker to stop a message, and all later requests fail.
  Endpoints(const tcp::Interface& interface, int ranks, bool is_disposable = false);
  /// Delivers what has been sent, for a bounded time, and closes the connections.
  ~Endpoints();
  Endpoints(const Endpoints&) = delete;
  Endpoints& operator=(const Endpoints&) = delete;

  [[nodiscard]] const std::string& address() const { return address_; }
  /// Takes every rank's `address`, and starts the thread. What has been sent is delivered even if the process exits.
  void connect(std::vector<std::string> addresses);

  Request send(const void* data, std::size_t size_bytes, int peer, std::uint64_t tag);
  Request recv(void* data, std::size_t size_bytes, std::uint64_t tag);
  /// Makes progress, and returns whether all of `requests` have ended or one has failed.
  bool test(std::span<Request> requests);
  /// Sleeps until the network has news, for at most `limit`.
  void await_news(Clock::duration limit);
  /// Cancels what can be cancelled and lets go of the rest. Returns whether none of it may still touch memory.
  bool abandon(std::span<Request> requests) noexcept;

 private:
  static void poll_request(Request& request);
  void progress();
  void run_in_background();
  void stop_thread();
  void flush_at_exit();
  void flush();
  void close_all();

  bool is_disposable_;
  OwnedContext context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, api().ucp_worker_destroy};
  std::string address_;
  int event_descriptor_ = -1;

  std::mutex mutex_;
  std::vector<std::string> addresses_;
  std::vector<ucp_ep_h> endpoints_;
  /// Whether messages were abandoned since the last that succeeded. Progress could then touch memory that is gone.
  bool abandoned_ = false;
  std::condition_variable resumed_;
  std::shared_ptr<void> live_endpoints_;
  std::atomic<bool> used_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace gradsync::detail::ucx
