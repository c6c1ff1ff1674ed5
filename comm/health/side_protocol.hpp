#pragma once

#include <map>
#include <optional>

#include "comm/health/context.hpp"
#include "comm/health/inquiry.hpp"
#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

/// What a rank says on the side channel, and what it does about what it hears. One thread uses it.
///
/// - A failure is passed on to all ranks.
/// - A rank that has waited for a third of the timeout asks the others where they are, and warns of the straggler.
///   A rank whose wait has failed asks again, for the verdict. All ranks that wait get there at about the same time, so
///   they take turns, twice as many in each, and leave the asking to one that has begun. Of two that begin at once, the
///   lower rank goes on.
/// - A rank that leaves says how many operations it has issued, so that one that waits for a later one fails at once.
/// - A rank within a `TimeoutExtension` keeps sending leases, each of which postpones the others' deadlines by one
///   timeout. If it dies the leases stop, so nobody waits for it until the extension's end.
class SideProtocol {
 public:
  /// `channel` may be null.
  SideProtocol(Context context, SideChannel* channel);

  /// How often `poll` should be called. Any thread may ask.
  [[nodiscard]] Clock::duration period() const { return period_; }

  /// Handles what has arrived and sends what is due. `overslept` is how late this call comes. Once a verdict is wanted,
  /// some call within `kLongestInquiry` returns what the ranks have said, unless another rank gives the verdict first.
  std::optional<Testimonies> poll(bool verdict_wanted, Clock::duration overslept);
  void announce_failure();
  void announce_departure();

 private:
  /// How long this rank lets lower ones go first.
  [[nodiscard]] Clock::duration stagger_delay() const;
  template <class Call>
  void try_channel(Call call);
  void receive();
  void handle(const Question& question);
  void handle(Answer answer);
  void begin_inquiry(bool final);
  void send_question();
  void renew_lease();
  void check_for_stall(const std::optional<FlightRecorder::Record>& subject);
  void report_stall(const FlightRecorder::Record& subject);
  std::optional<Testimonies> collect_statuses();
  void announce_and_flush(const SideChannel::Message& message);

  Context context_;
  SideChannel* channel_;
  Clock::duration period_;
  /// How long a wait may last before it is a stall.
  Clock::duration stall_threshold_;
  bool warned_ = false;
  bool channel_works_ = true;

  Inquiry inquiry_;
  Question last_answered_{};
  std::optional<Clock::time_point> others_asked_at_;
  std::optional<Clock::time_point> others_asked_final_at_;
  std::optional<Clock::time_point> verdict_wanted_since_;
  bool collected_ = false;

  /// The number of the oldest unfinished flight record, or 0.
  std::uint64_t watched_ = 0;
  Clock::time_point watched_since_;
  enum class Stall : std::uint8_t { none, asking, handled } stall_ = Stall::none;

  std::map<int, Status> departed_;
  bool departure_announced_ = false;

  std::optional<Clock::time_point> extending_since_;
  /// The end of the last lease that was sent or heard.
  Clock::time_point lease_end_;
};

}  // namespace gradsync::detail
