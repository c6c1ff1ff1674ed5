#include "comm/health/side_protocol.hpp"

#include <bit>

namespace gradsync::detail {

using namespace std::chrono_literals;
using Topic = SideChannel::Topic;

/// A process may end abruptly right after its last operation. The others get this long to finish that operation.
constexpr auto kLossGrace = 100ms;
/// The pause between final questions while late ranks could change who is blamed for a mismatch.
constexpr auto kRecountPeriod = 100ms;

SideProtocol::SideProtocol(Context context, SideChannel* channel)
    : context_(std::move(context)),
      channel_(channel),
      period_(channel_ != nullptr ? channel_->period() : 100ms),
      stall_threshold_(std::min<Timeout>(context_.timeout / 3, 30s)),
      inquiry_(context_.rank, context_.size),
      relay_(context_.rank, context_.size) {}

// Rank r waits about log2(r) turns, each long enough for a lower rank's question to be written and read.
Clock::duration SideProtocol::stagger_delay() const {
  const auto turns = static_cast<int>(std::bit_width(static_cast<unsigned>(context_.rank)));
  const Clock::duration latency = channel_ != nullptr ? channel_->latency() : 0s;
  return std::min<Clock::duration>(turns * period_, 700ms) + std::min<Clock::duration>(turns * 6 * latency, 3s);
}

// The group works without its side channel, so an error there is logged once and does not fail the group.
template <class Call>
void SideProtocol::try_channel(Call call) {
  if (channel_ == nullptr) return;
  try {
    call();
  } catch (const std::exception& error) {
    if (!std::exchange(warned_, true)) context_.log.warn("the side channel does not work: {}", error.what());
    channel_works_ = false;
    inquiry_.restart_silence_timers();
  }
}

std::optional<PeerStatuses> SideProtocol::poll(bool verdict_wanted, Clock::duration overslept) {
  if (context_.recorder->all_communicators_closed()) {
    gathering_ = false;
    announce_departure();
    return std::nullopt;
  }
  inquiry_.note_delay(overslept);
  channel_works_ = true;
  try_channel([&] {
    receive();
    send_answers();
  });
  check_for_loss(verdict_wanted);
  std::optional<PeerStatuses> statuses;
  if (verdict_wanted) {
    statuses = collect_statuses();
  } else {
    check_for_stall(context_.recorder->oldest_unfinished());
  }
  try_channel([&] {
    send_question();
    renew_lease();
  });
  return statuses;
}

void SideProtocol::receive() {
  const auto began = Clock::now();
  std::vector<int> awaited = relay_.awaited(began);
  gathering_ = !awaited.empty();
  std::ranges::copy(inquiry_.awaited(), std::back_inserter(awaited));
  const auto messages = channel_->receive(awaited);
  inquiry_.note_delay(channel_->latency());
  for (const SideChannel::Message& message : messages) {
    switch (message.topic) {
      case Topic::failure: return context_.failure->adopt(decode<Report>(message.text));
      case Topic::question: handle(decode<Question>(message.text)); break;
      case Topic::answer:
      case Topic::departure: handle(decode<Answers>(message.text)); break;
      case Topic::loss:
        if (lost_.empty()) first_lost_at_ = Clock::now();
        lost_.insert(std::stoi(message.text));
        break;
      case Topic::lease:
        lease_end_ = Clock::now() + Timeout(decode<Lease>(message.text).milliseconds);
        context_.failure->extensions()->grant(lease_end_);
        break;
    }
  }
  inquiry_.note_listened(began);
}

void SideProtocol::handle(const Question& question) {
  (question.final ? others_asked_final_at_ : others_asked_at_) = Clock::now();
  if (inquiry_.running()) {
    const bool superseded = question.final == inquiry_.is_final() ? question.asker < context_.rank : question.final;
    if (superseded && !collected_) {
      inquiry_.end();
      stall_ = Stall::handled;
    } else {
      inquiry_.restart_silence_timers();
    }
  }
  relay_.hear(question, [&] { return context_.recorder->status(); }, departed_, Clock::now());
}

void SideProtocol::handle(const Answers& answers) {
  inquiry_.note_answers(answers, Clock::now());
  const bool for_this_rank = !answers.is_departure() && answers.question.asker == context_.rank;
  if (!for_this_rank) relay_.merge(answers);
  // Answers to another rank lack the counts of the messages with this one.
  if (!for_this_rank && !answers.is_departure()) return;
  for (const Answers::Group& group : answers.groups) {
    if (!group.status.departed) continue;
    for (const int rank : group.ranks) departed_.try_emplace(rank, group.status);
  }
}

void SideProtocol::send_answers() {
  const auto outgoing = relay_.due();
  if (!outgoing) return;
  channel_->answer(outgoing->to, encode(outgoing->answers));
  relay_.note_sent();
}

void SideProtocol::check_for_loss(bool verdict_wanted) {
  if (lost_.empty() || Clock::now() < first_lost_at_ + kLossGrace) return;
  const auto subject = context_.recorder->oldest_unfinished();
  std::vector<int> ranks;
  std::ranges::copy_if(lost_, std::back_inserter(ranks), [&](int rank) {
    return !departed_.contains(rank) && (verdict_wanted || (subject && takes_part(rank, *subject)));
  });
  if (ranks.empty()) return;
  const std::string cause = describe_loss(ranks);
  context_.failure->record({subject ? subject->label.failed(cause) : cause, ranks});
}

void SideProtocol::begin_inquiry(bool final) {
  inquiry_.begin(final);
  for (const auto& [rank, status] : departed_) inquiry_.note_answers(Answers::departure(rank, status), Clock::now());
}

void SideProtocol::send_question() {
  const auto began = Clock::now();
  const auto question = collected_ ? std::nullopt : inquiry_.due(began);
  if (!question) return;
  channel_->announce({Topic::question, encode(*question)});
  inquiry_.note_sent(began, Clock::now());
}

void SideProtocol::renew_lease() {
  const auto limit = context_.failure->extensions()->own_end();
  const auto now = Clock::now();
  if (limit <= now) return extending_since_.reset();
  if (!extending_since_) extending_since_ = now;
  // One rank's lease covers all ranks with an extension, so stagger them, unless a peer has just reported a stall.
  const Clock::duration eighth = context_.timeout / 8;
  const Clock::duration stagger = std::min(stagger_delay(), eighth);
  const bool urgent = others_asked_at_ > now - context_.timeout;
  if (!urgent && now < *extending_since_ + stagger) return;
  const auto end = std::min(limit, now + context_.timeout);
  if (lease_end_ >= std::min(limit - period_, now + (6 * eighth) - stagger)) return;
  channel_->announce({Topic::lease, encode(Lease{std::chrono::ceil<Timeout>(end - now).count()})});
  lease_end_ = end;
}

void SideProtocol::check_for_stall(const std::optional<FlightRecorder::Record>& subject) {
  const auto now = Clock::now();
  const std::uint64_t number = subject ? subject->label.record : 0;
  if (std::exchange(watched_, number) != number || !subject) {
    watched_since_ = now;
    stalls_at_ = now + stall_threshold_;
    stall_ = Stall::none;
    inquiry_.end();
  }
  if (!subject) return;
  if (const auto finding = judge_departures(*subject, context_.rank, departed_))
    return context_.failure->record({subject->label.failed(finding->cause), finding->culprits});

  if (stall_ == Stall::none && now >= stalls_at_ + stagger_delay()) {
    const auto recently = [&](const auto& when) { return when && now < *when + inquiry_.silence_limit(); };
    const bool defer =
        (others_asked_at_ > watched_since_ && recently(others_asked_at_)) || recently(others_asked_final_at_);
    stall_ = defer ? Stall::handled : Stall::asking;
    if (!defer && channel_ != nullptr) begin_inquiry(false);
  }
  if (stall_ == Stall::asking && (channel_ == nullptr || !channel_works_ || inquiry_.is_complete()))
    report_stall(*subject);
}

// The inquiry stays open, so that if the wait later times out, a dead rank already counts as silent.
void SideProtocol::report_stall(const FlightRecorder::Record& subject) {
  stall_ = Stall::handled;
  const auto finding =
      judge(subject, context_.rank, inquiry_.peer_statuses(context_.recorder->status()), Trigger::stall);
  const std::chrono::duration<double> waited = stalls_at_ - watched_since_;
  if (finding && finding->provisional) {
    stall_ = Stall::none;
    stalls_at_ += stall_threshold_;
  } else if (finding && finding->unrecoverable) {
    return context_.failure->record({subject.label.failed(finding->cause), finding->culprits});
  }
  if (Clock::now() < context_.failure->extensions()->not_before()) return;
  context_.log.warn("{} has waited {:.3g} s of {:g}{}", subject.label.text_with_step(), waited.count(),
                    seconds(context_.timeout), finding ? ": " + finding->cause : "");
}

// Ranks of one host see a mismatch at once, perhaps before most other ranks have reached the collective. The wait for
// those ends with the operation's timeout, and well before the ranks that defer to this one give up.
bool SideProtocol::awaits_late_ranks(Clock::time_point wanted_since, Clock::time_point now) const {
  const auto subject = context_.recorder->oldest_unfinished();
  if (!subject) return false;
  const auto began = subject->label.record == watched_ ? watched_since_ : wanted_since;
  if (now - began >= context_.timeout || now - wanted_since >= kLongestInquiry / 2) return false;
  const auto finding =
      judge(*subject, context_.rank, inquiry_.peer_statuses(context_.recorder->status()), Trigger::error);
  return finding && finding->provisional;
}

std::optional<PeerStatuses> SideProtocol::collect_statuses() {
  if (collected_) return std::nullopt;
  const auto now = Clock::now();
  if (!verdict_wanted_since_) {
    verdict_wanted_since_ = now;
    // Discard answers about an earlier stall, because that operation has finished since.
    const auto oldest = context_.recorder->oldest_unfinished();
    if (!oldest || oldest->label.record != watched_) inquiry_.end();
  }
  const Clock::duration waited = now - *verdict_wanted_since_;
  const bool defer = others_asked_final_at_ && now < *others_asked_final_at_ + inquiry_.silence_limit();
  if (!inquiry_.is_final() && !defer && (inquiry_.running() || waited >= stagger_delay())) begin_inquiry(true);

  const bool gives_up = waited >= (channel_works_ ? kLongestInquiry - 1s : kGrace);
  if (!gives_up && !(inquiry_.is_final() && inquiry_.is_complete())) return std::nullopt;
  if (!gives_up && awaits_late_ranks(*verdict_wanted_since_, now)) {
    if (now >= recount_at_) {
      begin_inquiry(true);
      recount_at_ = now + kRecountPeriod;
    }
    return std::nullopt;
  }
  collected_ = true;
  if (!inquiry_.is_final()) begin_inquiry(true);
  return inquiry_.peer_statuses(context_.recorder->status());
}

void SideProtocol::flush() {
  std::ignore = poll_until(Clock::now() + 500ms, [&] { return channel_->flushed(); });
}

void SideProtocol::leave() {
  try_channel([&] {
    if (channel_->leave()) flush();
  });
}

void SideProtocol::announce_failure() {
  try_channel([&] {
    channel_->announce({Topic::failure, encode(context_.failure->report())});
    flush();
  });
}

void SideProtocol::announce_departure() {
  if (std::exchange(departure_announced_, true)) return;
  // Suppress the warning about a broken channel, because the store may already be gone at the end of a job.
  warned_ = true;
  try_channel([&] {
    Status status = context_.recorder->status();
    status.depart();
    channel_->announce({Topic::departure, encode(Answers::departure(context_.rank, std::move(status)))});
  });
}

}  // namespace gradsync::detail
