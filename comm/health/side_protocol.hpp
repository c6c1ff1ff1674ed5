#pragma once

#include <map>
#include <optional>
#include <set>

#include "comm/health/context.hpp"
#include "comm/health/inquiry.hpp"
#include "comm/health/relay.hpp"
#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

/// Decides what a rank sends on the side channel, and how it reacts to messages. Only the monitor thread uses it.
///
/// - A rank that fails sends its report to all ranks.
/// - A rank that has waited for a third of the timeout (a stall) asks the others for their status, and logs the
///   straggler. When its wait fails it asks a final question, to name the culprit. To keep all waiting ranks from
///   asking at once, each delays by a time that grows with log2(rank), and defers to a rank that is already asking. If
///   two begin together, the lower rank continues.
/// - A rank that leaves sends how many operations it has issued, so that a rank waiting for a later one fails at once.
/// - If the channel sees that a rank's process has ended without leaving, every operation that needs it fails at once.
/// - A rank within a `TimeoutExtension` keeps sending leases, each of which postpones the others' deadlines by one
///   timeout. If it dies the leases stop, so nobody waits for it until the extension's end.
class SideProtocol {
 public:
  /// `channel` may be null.
  SideProtocol(Context context, SideChannel* channel);

  /// How often `poll` should be called. Any thread may ask.
  [[nodiscard]] Clock::duration period() const { return period_; }

  /// Handles new messages and sends what is due. `overslept` is how late this call is. Once `verdict_wanted` is set, a
  /// call within `kLongestInquiry` returns all ranks' statuses, unless another rank reports the failure first.
  std::optional<PeerStatuses> poll(bool verdict_wanted, Clock::duration overslept);
  void announce_failure();
  void announce_departure();
  /// Ends this rank's use of the channel.
  void leave();
  /// Whether this rank is waiting for answers to pass on, and so should be polled more often.
  [[nodiscard]] bool is_gathering() const { return gathering_; }

 private:
  /// Returns how long this rank waits before it asks, so that lower ranks ask first.
  [[nodiscard]] Clock::duration stagger_delay() const;
  template <class Call>
  void try_channel(Call call);
  void receive();
  void handle(const Question& question);
  void handle(const Answers& answers);
  void send_answers();
  void check_for_loss(bool verdict_wanted);
  void begin_inquiry(bool final);
  void send_question();
  void renew_lease();
  void check_for_stall(const std::optional<FlightRecorder::Record>& subject);
  void report_stall(const FlightRecorder::Record& subject);
  [[nodiscard]] bool awaits_late_ranks(Clock::time_point wanted_since, Clock::time_point now) const;
  std::optional<PeerStatuses> collect_statuses();
  void flush();

  Context context_;
  SideChannel* channel_;
  Clock::duration period_;
  /// How long a wait may last before it is a stall.
  Clock::duration stall_threshold_;
  bool warned_ = false;
  bool channel_works_ = true;
  bool gathering_ = false;
  bool departure_announced_ = false;

  Inquiry inquiry_;
  Relay relay_;
  std::optional<Clock::time_point> others_asked_at_;
  std::optional<Clock::time_point> others_asked_final_at_;
  std::optional<Clock::time_point> verdict_wanted_since_;
  Clock::time_point recount_at_;
  bool collected_ = false;

  /// The number of the oldest unfinished flight record, or 0.
  std::uint64_t watched_ = 0;
  Clock::time_point watched_since_;
  /// When to ask about that record. It is put off again for as long as late ranks could change who is blamed.
  Clock::time_point stalls_at_;
  enum class Stall : std::uint8_t { none, asking, handled } stall_ = Stall::none;

  std::map<int, Status> departed_;
  std::set<int> lost_;
  Clock::time_point first_lost_at_;

  std::optional<Clock::time_point> extending_since_;
  /// The end of the last lease that was sent or heard.
  Clock::time_point lease_end_;
};

}  // namespace gradsync::detail
