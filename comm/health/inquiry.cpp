#include "comm/health/inquiry.hpp"

#include <algorithm>

namespace gradsync::detail {
namespace {

constexpr std::chrono::seconds kShortestSilence{2};
constexpr std::chrono::milliseconds kRepeatPeriod{400};
/// A rank needs up to about this many store calls to read a question and write its answer.
constexpr int kCallsToAnswer = 12;

}  // namespace

void Inquiry::begin(bool final) {
  question_ = {self_, question_.serial + 1, final};
  if (!running()) first_serial_ = question_.serial;
  ranks_.resize(static_cast<std::size_t>(size_));
  for (Rank& rank : ranks_) rank.answered = rank.status && rank.status->departed;
  ranks_[static_cast<std::size_t>(self_)].answered = true;
  first_sent_at_.reset();
  repeat_at_ = {};
}

void Inquiry::end() {
  ranks_.clear();
  longest_delay_ = slowest_answer_ = {};
}

std::optional<Question> Inquiry::due(Clock::time_point now) const {
  const bool open = !std::ranges::all_of(ranks_, &Rank::answered);
  return open && now >= repeat_at_ ? std::optional(question_) : std::nullopt;
}

void Inquiry::note_sent(Clock::time_point began, Clock::time_point ended) {
  const Clock::time_point first = first_sent_at_.value_or(ended);
  first_sent_at_ = first;
  note_delay((ended - began) / 2);
  // A stall may last for minutes, so questions about it back off. A final question is repeated at a fixed rate, because
  // the other ranks hold back their own for as long as they keep receiving it.
  repeat_at_ = ended + kRepeatPeriod + (question_.final ? Clock::duration() : ended - first);
  for (Rank& rank : ranks_) {
    if (!rank.answered && !rank.asked_at) rank.asked_at = ended;
  }
}

void Inquiry::note_answer(const Answer& answer, Clock::time_point now) {
  const bool ours = answer.question.asker == self_ && answer.question.serial >= first_serial_;
  if (!running() || (!ours && !answer.status.departed)) return;
  Rank& rank = ranks_.at(static_cast<std::size_t>(answer.rank));
  if (rank.answered && !answer.status.departed) return;
  // Ignore the delay of a rank that already counts as silent: it was probably suspended, and is no guide to others.
  if (ours && rank.asked_at && reply_of(rank) == PeerStatus::Reply::pending)
    slowest_answer_ = std::max(slowest_answer_, now - *rank.asked_at);
  rank.status = answer.status;
  rank.answered = answer.status.departed || answer.question.serial == question_.serial;
  rank.asked_at = rank.answered || !first_sent_at_ ? std::nullopt : std::optional(now);
}

void Inquiry::restart_silence_timers() {
  for (Rank& rank : ranks_) rank.asked_at.reset();
  repeat_at_ = {};
}

std::vector<int> Inquiry::awaited() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!ranks_[static_cast<std::size_t>(rank)].answered) ranks.push_back(rank);
  }
  return ranks;
}

Clock::duration Inquiry::silence_limit() const {
  return kShortestSilence + std::max(kCallsToAnswer * longest_delay_, slowest_answer_);
}

PeerStatus::Reply Inquiry::reply_of(const Rank& rank) const {
  using enum PeerStatus::Reply;
  if (rank.answered) return answered;
  return rank.asked_at && listened_at_ - *rank.asked_at >= silence_limit() ? silent : pending;
}

bool Inquiry::is_complete() const {
  const auto pending = [&](const Rank& rank) { return reply_of(rank) == PeerStatus::Reply::pending; };
  return running() && std::ranges::none_of(ranks_, pending);
}

PeerStatuses Inquiry::peer_statuses(Status own) const {
  PeerStatuses all(static_cast<std::size_t>(size_), {.reply = PeerStatus::Reply::pending});
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) all[rank] = {ranks_[rank].status, reply_of(ranks_[rank])};
  all[static_cast<std::size_t>(self_)] = {std::move(own)};
  return all;
}

}  // namespace gradsync::detail
