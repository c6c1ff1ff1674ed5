// Finding out together that no call is in flight anywhere, although a handler may make new ones at any time.
//
// In each *round*, every worker waits until it is *quiet* (it awaits no reply and owes none), tells all others whether
// it has made a call since its last round, and waits to hear the same from them. After a round in which nobody has,
// there was a moment between the last two rounds when all were quiet at once, and so they stay. All hear the same, so
// all stop after the same round, and whoever is not heard from is the one that is late.
//
// A worker that only serves may wait in the first round for hours. So those that are still at work keep telling it so.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

#include "comm/deadline.hpp"
#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

class Farewell {
 public:
  Farewell(int rank, int size) : rank_(rank), peers_(static_cast<std::size_t>(size)) {}

  void hear_quiet(int worker, bool made_calls, Timeout its_timeout) {
    at(worker).rounds.push_back(made_calls);
    patience_ = std::min(patience_.value_or(its_timeout), its_timeout);
  }
  /// The shortest timeout of those that have been heard.
  [[nodiscard]] std::optional<Timeout> patience() const { return patience_; }
  /// Those that wait for this worker in this round.
  [[nodiscard]] std::vector<int> waiting() const {
    return others_where([](const Peer& peer) { return !peer.loss && !peer.rounds.empty(); });
  }
  /// No round waits for it any more.
  void hear_gone(const Fault& loss) { at(loss.worker).loss = loss; }

  [[nodiscard]] std::optional<Fault> loss_of(int worker) const { return peers_[static_cast<std::size_t>(worker)].loss; }
  [[nodiscard]] std::vector<int> gone() const {
    return others_where([](const Peer& peer) { return peer.loss.has_value(); });
  }
  /// In this round.
  [[nodiscard]] std::vector<int> unheard() const {
    return others_where([](const Peer& peer) { return !peer.loss && peer.rounds.empty(); });
  }

  /// Once nobody is unheard. Returns whether any other worker had made calls.
  bool end_round() {
    bool made_calls = false;
    for (Peer& peer : peers_) {
      if (peer.rounds.empty()) continue;
      made_calls = made_calls || peer.rounds.front();
      peer.rounds.pop_front();
    }
    return made_calls;
  }

 private:
  struct Peer {
    /// It may be a round ahead.
    std::deque<bool> rounds;
    std::optional<Fault> loss;
  };

  Peer& at(int worker) { return peers_[static_cast<std::size_t>(worker)]; }

  [[nodiscard]] std::vector<int> others_where(bool (*chosen)(const Peer&)) const {
    std::vector<int> workers;
    for (int worker = 0; const Peer& peer : peers_) {
      if (worker != rank_ && chosen(peer)) workers.push_back(worker);
      ++worker;
    }
    return workers;
  }

  int rank_;
  std::vector<Peer> peers_;
  std::optional<Timeout> patience_;
};

}  // namespace gradsync::detail::remote
