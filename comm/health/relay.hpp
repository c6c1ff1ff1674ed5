// Gathering the answers to a question along a tree, so that no rank has to hear from every other.
//
// The asker is the root of a `RankTree`. Every rank merges its own status with those that reach it, lists equal
// statuses once, and passes the result up. A dead rank would hide its whole subtree. So the asker repeats the question
// with the ranks that are still missing, and whenever no answer has come since the last time, it raises
// `Question::hops`: answers then skip that many levels. In the end each missing rank reports straight to the asker, and
// only from then on does its silence count against it.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "comm/health/messages.hpp"

namespace gradsync::detail {

/// Returns the ranks through which the answers of the `missing` ranks below `self` would reach it.
std::vector<int> answer_sources(const Question& question, int self, int size, const std::function<bool(int)>& missing);

/// One rank's part in another rank's inquiry. Like `Inquiry`, it does no I/O and reads no clock.
class Relay {
 public:
  struct Outgoing {
    int to = 0;
    Answers answers{};
  };

  Relay(int self, int size) : self_(self), size_(size) {}

  /// Takes a new or repeated question. For a new one it calls `own_status`, and also answers for the `departed` ranks.
  void hear(const Question& question, const std::function<Status()>& own_status, const std::map<int, Status>& departed,
            Clock::time_point now);
  void merge(const Answers& answers);

  /// Returns the ranks whose answers this rank still has to pass on.
  [[nodiscard]] std::vector<int> awaited(Clock::time_point now) const;
  /// Returns what has to be sent, if there is anything new.
  [[nodiscard]] std::optional<Outgoing> due() const;
  void note_sent() { changed_ = false; }

 private:
  void add(Status status, const std::vector<int>& ranks);

  int self_;
  int size_;
  Question question_{};
  Clock::time_point heard_at_;
  /// The ranks whose statuses have come here, and those of the statuses that the asker still lacks.
  std::set<int> known_;
  std::vector<Answers::Group> groups_;
  bool changed_ = false;
  /// Answers that have overtaken their question.
  std::deque<Answers> early_;
};

}  // namespace gradsync::detail
