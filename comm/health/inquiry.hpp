#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "comm/health/messages.hpp"
#include "comm/health/verdict.hpp"

namespace gradsync::detail {

/// One rank's questions to the others about where they are, and what has come of them. It sends nothing and reads no
/// clock; its `Monitor` does both.
///
/// A store keeps only the last question and each rank's last answer, so either can be overwritten before it is read.
/// A question is therefore repeated until all ranks have answered it.
///
/// A rank that does not answer may be dead, or merely slow. It counts as silent only once this rank has listened to a
/// working channel for `silence_limit`, which grows with every delay that this rank has seen: of the channel, of its
/// own thread, and of the other answers.
class Inquiry {
 public:
  Inquiry(int self, int size) : self_(self), size_(size) {}

  /// Puts a new question. The silence of ranks that have not answered the one before goes on counting.
  void begin(bool final);
  /// Forgets all answers and delays.
  void end();
  [[nodiscard]] bool running() const { return !ranks_.empty(); }
  [[nodiscard]] bool is_final() const { return running() && question_.final; }

  /// The question, if it is time to send it or to repeat it.
  [[nodiscard]] std::optional<Question> due(Clock::time_point now) const;
  void note_sent(Clock::time_point began, Clock::time_point ended);
  void note_answer(const Answer& answer, Clock::time_point now);
  /// All that had arrived by `began` has been noted.
  void note_listened(Clock::time_point began) { listened_at_ = began; }
  /// One call of the channel took this long, or this rank's thread woke this late.
  void note_delay(Clock::duration delay) { longest_delay_ = std::max(longest_delay_, delay); }
  /// The question may not have reached anybody, so silence counts anew from when it is next sent.
  void note_disturbance();

  /// The ranks that have not answered the last question.
  [[nodiscard]] std::vector<int> awaited() const;
  [[nodiscard]] Clock::duration silence_limit() const;
  /// Whether each rank has answered or is silent.
  [[nodiscard]] bool settled() const;
  [[nodiscard]] Testimonies testimonies(Status own) const;

 private:
  struct Rank {
    std::optional<Status> status{};
    bool answered = false;
    std::optional<Clock::time_point> asked_at{};
  };

  [[nodiscard]] Testimony::Reply reply_of(const Rank& rank) const;

  int self_;
  int size_;
  std::vector<Rank> ranks_;
  Question question_{};
  std::uint64_t first_serial_ = 0;
  std::optional<Clock::time_point> first_sent_at_;
  Clock::time_point repeat_at_;
  Clock::time_point listened_at_;
  Clock::duration longest_delay_{};
  Clock::duration slowest_answer_{};
};

}  // namespace gradsync::detail
