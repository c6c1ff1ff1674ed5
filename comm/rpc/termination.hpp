// Termination detection: finding out together that no call is in flight anywhere, although a handler may make new ones
// at any time.
//
// In each *round*, every worker waits until it is *quiet* (it awaits no reply and owes none), tells all others whether
// it has made a call since its last round, and waits to hear the same from them. After a round in which nobody has,
// there was a moment between the last two rounds when all were quiet at once, and so they stay. All hear the same, so
// all stop after the same round, and whoever is not heard from is the one that is late.
//
// A worker that only serves may wait in the first round for hours, so those that are still at work send it heartbeats.
#pragma once

#include <deque>

#include "comm/rpc/client.hpp"

namespace gradsync::detail::remote {

/// Thread-safe.
class TerminationDetector {
 public:
  TerminationDetector(const Settings& settings, Outbox& outbox, Client& client, Server& server)
      : settings_(settings), outbox_(outbox), client_(client), server_(server), peers_(settings.names.size()) {}

  /// Runs the rounds. Throws `GroupError` if the agent fails, or if nobody has been at work for `timeout`.
  void wait_for_all(Timeout timeout);
  /// Throws `GroupError` if any worker has left without taking part in the rounds.
  void require_nobody_gone() const;
  /// Tells the others not to wait for this worker.
  void leave(const std::string& reason);

  /// Takes a heartbeat, or the notice that a worker is quiet or gone.
  void receive(int peer, const Envelope& notice);
  /// Sends heartbeats if they are due and this worker is at work.
  void send_heartbeats();

 private:
  struct Peer {
    /// Whether it had made calls, for each round that it has told of. It may be a round ahead.
    std::deque<bool> rounds;
    std::optional<Fault> departure;
  };

  struct Load {
    /// When a request last came or a call last ended.
    Clock::time_point last_active;
    /// When all that is in flight here will have timed out.
    Clock::time_point busy_until;
  };

  [[nodiscard]] Load load() const;
  /// How many calls this worker has made, if it is quiet.
  [[nodiscard]] std::optional<std::uint64_t> calls_made_if_idle() const;
  void announce(const Envelope& notice);
  void wait_until(const std::function<bool()>& ready, Timeout timeout);
  /// Once all have been heard. Returns whether any worker had made calls.
  bool end_round(bool made_calls);
  /// Throws if something that this worker waits for is still missing.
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
