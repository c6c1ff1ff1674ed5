#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "comm/deadline.hpp"

namespace gradsync::detail {

/// Why a group failed, worded so that it reads the same on every rank.
struct Report {
  std::string message;
  std::vector<int> culprits{};
  bool timed_out = false;
};

/// A way for a report to reach other ranks that does not depend on the collectives.
class SideChannel {
 public:
  virtual ~SideChannel() = default;
  /// Neither call blocks.
  virtual void publish(const Report& report) noexcept = 0;
  virtual std::optional<Report> poll() = 0;
};

/// The first error of a group, shared with the private groups of its Reducers.
class Failure {
 public:
  void listen_to(const std::shared_ptr<SideChannel>& channel);

  /// Keeps and publishes `report` if it is the first, and returns whether it was.
  bool record(Report report);
  /// Records the exception being handled as a failure of rank `rank`, unless it is this group's error already.
  bool record_current_exception(int rank);
  /// Records `report`, then throws the first error.
  [[noreturn]] void raise(Report report);

  [[nodiscard]] bool happened() const noexcept { return happened_.load(std::memory_order_acquire); }
  /// Throws the first error, if there is one.
  void check() const;
  /// Asks the side channels for news.
  void refresh();
  void refresh_and_check() {
    refresh();
    check();
  }
  /// Valid once `happened()`.
  [[nodiscard]] const Report& report() const noexcept { return report_; }

  /// Says that an operation could not be stopped. Memory that it may write to is never released from then on.
  void mark_memory_at_risk() noexcept { memory_at_risk_ = true; }
  [[nodiscard]] bool memory_at_risk() const noexcept { return memory_at_risk_; }

 private:
  [[noreturn]] void throw_first() const;

  std::mutex mutex_;
  std::vector<std::weak_ptr<SideChannel>> channels_;
  Report report_;
  std::atomic<bool> happened_ = false;
  std::atomic<bool> memory_at_risk_ = false;
};

/// What a rank is doing, for messages.
struct Label {
  /// A string literal: "allreduce", "start-up", "bucket".
  const char* what = "";
  /// Which of them, where there are several.
  std::int64_t index = -1;
  /// The Reducer's step.
  std::int64_t step = -1;

  [[nodiscard]] std::string text() const;
};

/// Everything that can end a wait early: the group's failure and the deadline.
class Wait {
 public:
  Wait(Failure& failure, Timeout timeout, Label label, Clock::time_point start = Clock::now())
      : failure_(failure), timeout_(timeout), label_(label), deadline_(start + timeout) {}

  [[nodiscard]] Failure& failure() const { return failure_; }
  [[nodiscard]] const Label& label() const { return label_; }
  [[nodiscard]] Clock::time_point deadline() const { return deadline_; }

  /// Polls `ready()`, and returns false at the deadline. Throws if the group fails first.
  template <class Ready>
  [[nodiscard]] bool until(Ready ready) const {
    return poll_until(deadline_, [&] { return ready() || (failure_.refresh_and_check(), false); });
  }

  /// Fails the group because the deadline has passed. `cause` ends the message.
  [[noreturn]] void time_out(std::string_view cause, std::vector<int> culprits = {}) const;
  [[noreturn]] void time_out_waiting_for(std::vector<int> ranks) const;
  /// Fails the group for any other cause.
  [[noreturn]] void fail(std::string_view cause, std::vector<int> culprits = {}) const;

 private:
  Failure& failure_;
  Timeout timeout_;
  Label label_;
  Clock::time_point deadline_;
};

/// "rank 1, rank 2 and 14 more".
std::string name_ranks(std::span<const int> ranks);

/// Keeps `owner` alive for the rest of the process, because something that cannot be stopped may still use it.
void keep_forever(std::shared_ptr<const void> owner);

}  // namespace gradsync::detail
