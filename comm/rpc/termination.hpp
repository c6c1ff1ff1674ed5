// Termination detection tells shutdown when no call is in flight anywhere, although handlers may keep making calls.
//
// In each *round*, every worker waits until it is *idle* (it awaits no reply and owes none), tells all others whether
// it has made a call since the previous round, and waits for their reports. If nobody has, then all workers were idle
// at once at some moment between the two rounds, so no call can start again. All see the same reports and stop after
// the same round. A worker whose report is missing is the straggler.
//
// A worker that only serves may wait in the first round for hours, so busy workers send it heartbeats.
#pragma once

#include <deque>

#include "comm/rpc/client.hpp"

namespace gradsync::detail::remote {

/// Thread-safe.
class TerminationDetector {
 public:
  TerminationDetector(const Settings& settings, Outbox& outbox, Client& client, Server& server)
      : settings_(settings), outbox_(outbox), client_(client), server_(server), peers_(settings.names.size()) {}

  /// Runs rounds until all workers are idle. Throws `GroupError` if the agent fails, or none is busy for `timeout`.
  void wait_for_all(Timeout timeout);
  /// Throws `GroupError` if any worker has left without taking part in the rounds.
  void require_nobody_gone() const;
  /// Tells the others not to wait for this worker.
  void leave(const std::string& reason);

  /// Handles a heartbeat, or the notice that a worker is idle or gone.
  void receive(int peer, const Envelope& notice);
  /// If this worker is busy and heartbeats are due, sends one to each worker that is waiting in shutdown.
  void send_heartbeats();

 private:
  struct Peer {
    /// The peer's unread reports of whether it has made calls. There may be two, since it can be a round ahead.
    std::deque<bool> rounds;
    std::optional<Fault> departure;
  };

  struct Load {
    /// When a request last arrived or a call last ended.
    Clock::time_point last_active;
    /// The time by which all of this worker's calls and requests will have timed out.
    Clock::time_point busy_until;
  };

  [[nodiscard]] Load load() const;
  /// Returns how many calls this worker has made so far, or nothing if it is not idle.
  [[nodiscard]] std::optional<std::uint64_t> calls_made_if_idle() const;
  void announce(const Envelope& notice);
  void wait_until(const std::function<bool()>& ready, Timeout timeout);
  /// Consumes each peer's report for this round, and returns whether any worker has made calls.
  bool end_round(bool made_calls);
  /// Throws a `TimeoutError` that names what shutdown is waiting for, unless the wait has just ended.
  void throw_if_stalled(Timeout timeout) const;
  [[nodiscard]] std::vector<int> others_where(bool (*chosen)(const Peer&)) const;
  [[nodiscard]] std::vector<int> stragglers() const;

  const Settings& settings_;
  Outbox& outbox_;
  Client& client_;
  Server& server_;

  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
  /// The shortest timeout among the workers that are shutting down.
  std::optional<Timeout> shortest_timeout_;
  /// When another worker was last heard from, or a round began.
  Clock::time_point last_heard_{};
  Clock::time_point last_heartbeat_{};
  bool reported_idle_ = false;
};

}  // namespace gradsync::detail::remote
