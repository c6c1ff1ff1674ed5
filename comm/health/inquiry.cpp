#include "comm/health/inquiry.hpp"

#include <algorithm>

#include "comm/base/rank_tree.hpp"
#include "comm/health/relay.hpp"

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

std::optional<Question> Inquiry::due(Clock::time_point now) {
  if (now < repeat_at_ || std::ranges::all_of(ranks_, &Rank::answered)) return std::nullopt;
  if (!first_sent_at_) return question_;
  std::vector<bool> missing(ranks_.size());
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) missing[rank] = !ranks_[rank].answered;
  question_.set_missing(missing);
  if (!all_direct_ && now >= progress_at_ + kRepeatPeriod + (4 * longest_delay_)) {
    ++question_.hops;
    progress_at_ = now;
  }
  return question_;
}

bool Inquiry::is_direct(int rank) const { return RankTree(size_, self_).ancestor(rank, question_.hops) == self_; }

void Inquiry::note_sent(Clock::time_point began, Clock::time_point ended) {
  if (!first_sent_at_) progress_at_ = ended;
  const Clock::time_point first = first_sent_at_.value_or(ended);
  first_sent_at_ = first;
  note_delay((ended - began) / 2);
  all_direct_ = true;
  for (int index = 0; index < size_; ++index) {
    Rank& rank = ranks_[static_cast<std::size_t>(index)];
    if (rank.answered) continue;
    all_direct_ = all_direct_ && is_direct(index);
    if (!rank.asked_at && is_direct(index)) rank.asked_at = ended;
  }
  // A stall may last for minutes, so questions about it back off. A final question is repeated at a fixed rate, because
  // the other ranks hold back their own for as long as they keep receiving it.
  const bool backs_off = !question_.final && all_direct_;
  repeat_at_ = ended + kRepeatPeriod + (backs_off ? ended - first : Clock::duration());
}

void Inquiry::note_answers(const Answers& answers, Clock::time_point now) {
  for (const Answers::Group& group : answers.groups) {
    for (const int rank : group.ranks) note_answer(rank, answers.question, group.status, now);
  }
}

void Inquiry::note_answer(int from, const Question& question, const Status& status, Clock::time_point now) {
  const bool ours = question.asker == self_ && question.serial >= first_serial_;
  const bool departure = status.departed && (ours || question.serial == 0);
  if (!running() || (!ours && !departure)) return;
  Rank& rank = ranks_.at(static_cast<std::size_t>(from));
  if (rank.answered && !departure) return;
  // Ignore the delay of a rank that already counts as silent: it was probably suspended, and is no guide to others.
  if (ours && rank.asked_at && reply_of(rank) == PeerStatus::Reply::pending)
    slowest_answer_ = std::max(slowest_answer_, now - *rank.asked_at);
  if (!rank.answered) progress_at_ = now;
  rank.status = status;
  rank.answered = departure || question.serial == question_.serial;
  rank.asked_at = rank.answered || !first_sent_at_ || !is_direct(from) ? std::nullopt : std::optional(now);
}

void Inquiry::restart_silence_timers() {
  for (Rank& rank : ranks_) rank.asked_at.reset();
  repeat_at_ = {};
}

std::vector<int> Inquiry::awaited() const {
  if (!running()) return {};
  return answer_sources(question_, self_, size_,
                        [&](int rank) { return !ranks_[static_cast<std::size_t>(rank)].answered; });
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
