#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/health/messages.hpp"
#include "comm/health/verdict.hpp"

namespace gradsync::detail {

/// Tracks one rank's request for the other ranks' statuses (a `Question`) and their answers. It does no I/O and reads
/// no clock; `SideProtocol` does both. A question is repeated until all ranks have answered, because a store keeps only
/// the last question and each rank's last answer, so either can be overwritten unread. The answers come along a tree,
/// which `Relay` describes.
///
/// A rank that does not answer may be dead or merely slow. It counts as silent only after this rank has polled a
/// working channel for `silence_limit`, which grows with the delays seen in the channel, this thread and other answers.
class Inquiry {
 public:
  Inquiry(int self, int size) : self_(self), size_(size) {}

  /// Starts a new question. For a rank that has not answered the previous one, the silence timer keeps running.
  void begin(bool final);
  /// Forgets all answers and delays.
  void end();
  [[nodiscard]] bool running() const { return !ranks_.empty(); }
  [[nodiscard]] bool is_final() const { return running() && question_.final; }

  /// Returns the question if it is time to send or repeat it.
  [[nodiscard]] std::optional<Question> due(Clock::time_point now);
  void note_sent(Clock::time_point began, Clock::time_point ended);
  void note_answers(const Answers& answers, Clock::time_point now);
  /// Records that every answer that arrived before `began` has been passed to `note_answers`.
  void note_listened(Clock::time_point began) { listened_at_ = began; }
  /// Records that a call on the channel took this long, or that the monitor thread woke this late.
  void note_delay(Clock::duration delay) { longest_delay_ = std::max(longest_delay_, delay); }
  /// Call this if the question may have been lost. The timers start again when it is next sent.
  void restart_silence_timers();

  /// The ranks through which the missing answers to the last question would come.
  [[nodiscard]] std::vector<int> awaited() const;
  [[nodiscard]] Clock::duration silence_limit() const;
  /// Whether each rank has answered or is silent.
  [[nodiscard]] bool is_complete() const;
  [[nodiscard]] PeerStatuses peer_statuses(Status own) const;

 private:
  struct Rank {
    std::optional<Status> status{};
    bool answered = false;
    std::optional<Clock::time_point> asked_at{};
  };

  void note_answer(int from, const Question& question, const Status& status, Clock::time_point now);
  /// Whether the rank has been asked to answer straight to this one.
  [[nodiscard]] bool is_direct(int rank) const;
  [[nodiscard]] PeerStatus::Reply reply_of(const Rank& rank) const;

  int self_;
  int size_;
  std::vector<Rank> ranks_;
  Question question_{};
  std::uint64_t first_serial_ = 0;
  std::optional<Clock::time_point> first_sent_at_;
  Clock::time_point repeat_at_;
  /// When the last new answer came, or the answers were last rerouted.
  Clock::time_point progress_at_;
  bool all_direct_ = false;
  Clock::time_point listened_at_;
  Clock::duration longest_delay_{};
  Clock::duration slowest_answer_{};
};

}  // namespace gradsync::detail
