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

/// An error from NCCL or MPI that may have been caused by another rank, such as a lost connection.
class PeerError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Passes a failure to the ranks on this host (through shared memory) or to this rank's GPU (through pinned memory).
/// They must know of it before they continue a collective, and the side channel is too slow for that.
class FailureNotifier {
 public:
  virtual ~FailureNotifier() = default;
  /// Neither `publish` nor `poll` may block.
  virtual void publish(const Report& report) noexcept = 0;
  virtual std::optional<Report> poll() = 0;
  /// Returns text for this rank's error, saying which of its data a failure now corrupts. Called before `publish`.
  [[nodiscard]] virtual std::string local_consequence() const { return {}; }
};

/// Why the other ranks are asked for their status: a wait is slow, a wait has timed out, or a call has failed.
enum class Trigger : std::uint8_t { stall, timeout, error };

/// Who is at fault, and why.
struct Finding {
  std::string cause{};
  std::vector<int> culprits{};
  /// True if waiting longer cannot help, because collectives are mismatched or a rank has left.
  bool unrecoverable = false;
  /// True if ranks that have yet to issue a mismatched collective could change which ranks are outvoted.
  bool provisional = false;
};

/// The result of asking the other ranks for their status.
struct Diagnosis {
  /// The finding is empty if there is no evidence against any rank.
  std::optional<Finding> finding{};
  /// Whether there was a side channel to ask on.
  bool asked = false;
  bool all_answered = false;
};

/// The interface through which a `Failure` uses the group's `Monitor`.
class Diagnoser {
 public:
  virtual ~Diagnoser() = default;
  /// Call this only if the group is about to fail. It takes up to `kLongestInquiry`, and the others up to `kGrace`.
  virtual Diagnosis diagnose(const Label& label, Trigger trigger) = 0;
  /// `here` is true if the failure began on this rank, and false if another rank reported it.
  virtual void group_failed(bool here) noexcept = 0;
  /// After a failure, waits until the flight record is written and the other ranks have had time to get the report.
  virtual void wait_until_propagated() = 0;
};

/// The first error of a group and its Reducers. Any thread may record one; the first is sent to the other ranks, and
/// every later call on the group throws it.
class Failure {
 public:
  /// `suffix` is appended to the message of a failure that begins on this rank. Throws `GroupError` if the process
  /// cannot start the threads that deadlines need.
  explicit Failure(std::string suffix = {}, std::shared_ptr<Extensions> extensions = std::make_shared<Extensions>());

  [[nodiscard]] const std::shared_ptr<Extensions>& extensions() const { return extensions_; }

  void add_notifier(const std::shared_ptr<FailureNotifier>& notifier);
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
  /// Polls the notifiers, and adopts a failure that another rank has published through one of them.
  void refresh();
  void refresh_and_check() {
    refresh();
    check();
  }
  /// The report may be read only after `happened()` has returned true.
  [[nodiscard]] const Report& report() const noexcept { return report_; }

  /// Asks the other ranks who is to blame, for a group that is about to fail.
  Diagnosis diagnose(const Label& label, Trigger trigger);
  /// After a failure, waits until the other ranks have had time to receive the report.
  void wait_until_propagated() const;

  /// Records that an operation could not be aborted, so that memory it may still write to is never freed.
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
  std::vector<std::weak_ptr<FailureNotifier>> notifiers_;
  std::weak_ptr<Diagnoser> diagnoser_;
  Report report_;
  std::string local_consequence_;
  std::atomic<bool> happened_ = false;
  std::atomic<bool> memory_at_risk_ = false;
};

/// One blocking wait, which ends early if the group fails or the deadline passes. `label` names it in errors.
class Wait {
 public:
  Wait(Failure& failure, Timeout timeout, Label label, Clock::time_point start = Clock::now())
      : failure_(failure), timeout_(timeout), label_(label), start_(start) {}

  [[nodiscard]] Failure& failure() const { return failure_; }
  [[nodiscard]] const Label& label() const { return label_; }
  /// The deadline is not fixed: a `TimeoutExtension` on any rank can move it.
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
  /// Like `run_until`, but follows this wait's deadline as it moves.
  [[nodiscard]] bool run(std::function<void()> call) const;

  /// Fails the group because the deadline has passed. `cause` ends the message, unless asking the other ranks gives a
  /// better one.
  [[noreturn]] void time_out(std::string_view cause, std::vector<int> culprits = {}) const;
  /// Like `time_out`, but blames `ranks` only if there is no side channel, since they may be waiting for others.
  [[noreturn]] void time_out_waiting_for(std::vector<int> ranks) const;
  /// Like `time_out`, but reports `finding` without asking the other ranks.
  [[noreturn]] void time_out_with(Finding finding) const;
  /// Fails the group with `cause`, unless asking the other ranks reveals a mismatch or a rank that has left.
  [[noreturn]] void fail_with_inquiry(std::string_view cause, std::vector<int> culprits) const;
  /// Fails the group with `cause`, without asking the other ranks.
  [[noreturn]] void fail(std::string_view cause, std::vector<int> culprits = {}) const;

 private:
  Failure& failure_;
  Timeout timeout_;
  Label label_;
  Clock::time_point start_;
};

/// This is appended to the message of an error that names no culprit.
inline constexpr const char* kCulpritUnknown = "; it is not known which rank is at fault";

/// Returns, for example, "rank 1 and rank 2". Beyond eight ranks it ends with "and 14 more".
std::string name_ranks(std::span<const int> ranks);

/// Ranks grouped by a value that they reported. The largest group is first, and ties go to the lowest rank.
using RankGroups = std::vector<std::vector<int>>;
/// `answers` is indexed by rank. A rank without a value is in no group.
RankGroups group_by_value(std::span<const std::optional<std::uint64_t>> answers);
/// Given at least two groups, returns the ranks outside the largest, or all ranks if the two largest are tied.
std::vector<int> outvoted(const RankGroups& groups);

/// This is set whenever a group of this process fails, because a rank may then be gone. Whoever has seen all ranks
/// since may clear it.
std::atomic<bool>& ranks_may_be_lost();

/// Keeps `owner` alive for the rest of the process, because something that cannot be stopped may still use it.
void keep_forever(std::shared_ptr<const void> owner);

}  // namespace gradsync::detail
