#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/base/deadline.hpp"
#include "comm/base/label.hpp"
#include "comm/health/extensions.hpp"

namespace gradsync::detail {

/// Why a group failed, worded so that it reads the same on every rank.
struct Report {
  std::string message;
  std::vector<int> culprits{};
  bool timed_out = false;
};

/// An error of a vendor's library that another rank may have caused.
class PeerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A way for a report to reach nearby ranks or a device in step with their collectives, which a side channel is too
/// slow for.
class Alarm {
 public:
  virtual ~Alarm() = default;
  /// Neither call blocks.
  virtual void publish(const Report& report) noexcept = 0;
  virtual std::optional<Report> poll() = 0;
  /// What a failure now would cost this rank alone, as the end of its error's message. Asked just before `publish`.
  [[nodiscard]] virtual std::string damage() const { return {}; }
};

enum class Occasion : std::uint8_t { stall, timeout, error };

/// Who is at fault, and why.
struct Finding {
  std::string cause{};
  std::vector<int> culprits{};
  /// No amount of waiting would help.
  bool hopeless = false;
};

/// What came of asking the other ranks.
struct Diagnosis {
  /// Nothing if there is no evidence against any rank.
  std::optional<Finding> finding{};
  /// Whether there was a side channel to ask on.
  bool asked = false;
  bool all_answered = false;
};

/// What a failure needs from the side channel.
class Diagnoser {
 public:
  virtual ~Diagnoser() = default;
  /// Call only if the group is about to fail. Returns within `kLongestInquiry`, and the other calls within `kGrace`.
  virtual Diagnosis investigate(const Label& label, Occasion occasion) = 0;
  /// `here`, and not on a rank that has told this one.
  virtual void group_failed(bool here) noexcept = 0;
  /// After a failure: waits until the flight record is written, and the other ranks should have heard.
  virtual void await_news_spread() = 0;
};

/// The first error of a group, shared with the private groups of its Reducers.
class Failure {
 public:
  /// `suffix` ends the message of a failure that is recorded on this rank. Throws `GroupError` if the process cannot
  /// start the threads that deadlines need.
  explicit Failure(std::string suffix = {}, std::shared_ptr<Extensions> extensions = std::make_shared<Extensions>());

  [[nodiscard]] const std::shared_ptr<Extensions>& extensions() const { return extensions_; }

  void listen_to(const std::shared_ptr<Alarm>& notifier);
  void set_diagnoser(const std::shared_ptr<Diagnoser>& diagnoser);

  /// Keeps `report` if it is the first, and tells the other ranks.
  void record(Report report) { record_first(std::move(report), true); }
  /// Keeps another rank's report if it is the first.
  void adopt(Report report) { record_first(std::move(report), false); }
  /// Records the exception being handled as a failure of rank `rank`, unless the group has failed already.
  void record_current_exception(int rank);
  /// Records `report`, then throws the first error.
  [[noreturn]] void raise(Report report);

  [[nodiscard]] bool happened() const noexcept { return happened_.load(std::memory_order_acquire); }
  /// Throws the first error, if there is one.
  void check() const;
  /// Asks the alarms for news.
  void refresh();
  void refresh_and_check() {
    refresh();
    check();
  }
  /// Valid once `happened()`.
  [[nodiscard]] const Report& report() const noexcept { return report_; }

  /// Asks the other ranks who is to blame, for a group that is about to fail.
  Diagnosis investigate(const Label& label, Occasion occasion);
  /// After a failure: waits until the other ranks should have heard of it.
  void await_news_spread() const;

  /// Says that an operation could not be stopped. Memory that it may write to is never released from then on.
  void mark_memory_at_risk() noexcept { memory_at_risk_ = true; }
  [[nodiscard]] bool memory_at_risk() const noexcept { return memory_at_risk_; }

 private:
  void record_first(Report report, bool here);
  std::shared_ptr<Diagnoser> diagnoser() const;
  [[noreturn]] void throw_first() const;

  std::string suffix_;
  std::shared_ptr<Extensions> extensions_;
  std::shared_ptr<const void> clock_thread_;
  std::shared_ptr<const void> reserve_thread_;
  mutable std::mutex mutex_;
  mutable std::atomic<bool> propagated_ = false;
  std::vector<std::weak_ptr<Alarm>> notifiers_;
  std::weak_ptr<Diagnoser> diagnoser_;
  Report report_;
  std::string local_consequence_;
  std::atomic<bool> happened_ = false;
  std::atomic<bool> memory_at_risk_ = false;
};

/// Everything that can end a wait early: the group's failure and the deadline.
class Wait {
 public:
  Wait(Failure& failure, Timeout timeout, Label label, Clock::time_point start = Clock::now())
      : failure_(failure), timeout_(timeout), label_(label), start_(start) {}

  [[nodiscard]] Failure& failure() const { return failure_; }
  [[nodiscard]] const Label& label() const { return label_; }
  /// A `TimeoutExtension` on any rank can move it.
  [[nodiscard]] Clock::time_point deadline() const {
    return std::max(start_ + timeout_, failure_.extensions()->not_before());
  }

  /// Polls `ready()`, and returns false at the deadline. Throws if the group fails first.
  template <class Ready>
  [[nodiscard]] bool until(Ready ready) const {
    for (const Backoff backoff;; backoff.pause()) {
      if (ready()) return true;
      failure_.refresh_and_check();
      if (Clock::now() >= deadline()) return ready();
    }
  }
  /// `run_until` the deadline.
  [[nodiscard]] bool run(std::function<void()> call) const;

  /// Fails the group because the deadline has passed. `cause` ends the message, unless asking the other ranks gives a
  /// better one.
  [[noreturn]] void time_out(std::string_view cause, std::vector<int> culprits = {}) const;
  /// `ranks` may be waiting for others in turn, so they are the culprits only if there is no side channel to ask on.
  [[noreturn]] void time_out_waiting_for(std::vector<int> ranks) const;
  /// Asks nobody.
  [[noreturn]] void time_out_with(Finding finding) const;
  /// Fails the group for a cause that the other ranks may be able to explain better.
  [[noreturn]] void fail_with_inquiry(std::string_view cause, std::vector<int> culprits) const;
  /// Fails the group for any other cause.
  [[noreturn]] void fail(std::string_view cause, std::vector<int> culprits = {}) const;

 private:
  Failure& failure_;
  Timeout timeout_;
  Label label_;
  Clock::time_point start_;
};

/// Ends the message of an error that has no culprits.
inline constexpr const char* kCulpritUnknown = "; it is not known which rank is at fault";

/// "rank 1, rank 2 and 14 more".
std::string name_ranks(std::span<const int> ranks);

/// The ranks that gave each answer to one question: the largest group first, and of equals the one with the lowest
/// rank.
using RankGroups = std::vector<std::vector<int>>;
/// `answers` are by rank.
RankGroups group_by_value(std::span<const std::optional<std::uint64_t>> answers);
/// Of two groups or more: the ranks outside the largest, or all of them if there is a tie.
std::vector<int> outvoted(const RankGroups& groups);

/// Keeps `owner` alive for the rest of the process, because something that cannot be stopped may still use it.
void keep_forever(std::shared_ptr<const void> owner);

}  // namespace gradsync::detail
