#include "comm/health/failure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <system_error>

#include <gradsync/error.hpp>

#include "comm/base/background_call.hpp"

namespace gradsync {

GroupError::GroupError(const std::string& message, std::vector<int> culprits)
    : Error(message), culprits_(std::move(culprits)) {}

const std::vector<int>& GroupError::culprits() const noexcept { return culprits_; }

namespace detail {

Failure::Failure(std::string suffix, std::shared_ptr<Extensions> extensions)
    : suffix_(std::move(suffix)), extensions_(std::move(extensions)) {
  try {
    clock_thread_ = watch_for_stops();
    reserve_thread_ = keep_thread_in_reserve();
  } catch (const std::system_error& error) {
    throw GroupError(fmt::format("start-up failed: this process cannot start a thread: {}", error.what()), {});
  }
}

void Failure::add_notifier(const std::shared_ptr<FailureNotifier>& notifier) {
  const std::lock_guard lock(mutex_);
  std::erase_if(notifiers_, [](const auto& known) { return known.expired(); });
  notifiers_.push_back(notifier);
}

void Failure::set_diagnoser(const std::shared_ptr<Diagnoser>& diagnoser) {
  const std::lock_guard lock(mutex_);
  diagnoser_ = diagnoser;
}

std::shared_ptr<Diagnoser> Failure::diagnoser() const {
  const std::lock_guard lock(mutex_);
  return diagnoser_.lock();
}

void Failure::record_first(Report report, bool here) {
  {
    const std::lock_guard lock(mutex_);
    if (happened()) return;
    ranks_may_be_lost() = true;
    report_ = std::move(report);
    if (here) report_.message += suffix_;
    for (const auto& known : notifiers_) {
      const auto notifier = known.lock();
      if (!notifier) continue;
      local_consequence_ += notifier->local_consequence();
      notifier->publish(report_);
    }
    // Only now may a caller see the error, and so start to overwrite memory that other ranks were reading.
    happened_.store(true, std::memory_order_release);
  }
  if (const auto current = diagnoser()) current->group_failed(here);
}

void Failure::record_current_exception(int rank) {
  try {
    throw;
  } catch (const std::exception& error) {
    const bool from_peer = dynamic_cast<const PeerError*>(&error) != nullptr;
    const Diagnosis diagnosis = from_peer ? diagnose({}, Trigger::error) : Diagnosis{};
    if (const auto& finding = diagnosis.finding) {
      record({fmt::format("{}, and rank {} saw {}", finding->cause, rank, error.what()), finding->culprits});
    } else if (from_peer && !diagnosis.all_answered) {
      record({fmt::format("rank {} saw {}{}", rank, error.what(), kCulpritUnknown)});
    } else {
      record({fmt::format("rank {} failed: {}", rank, error.what()), {rank}});
    }
  } catch (...) {
    record({fmt::format("rank {} failed with an unknown exception", rank), {rank}});
  }
}

Diagnosis Failure::diagnose(const Label& label, Trigger trigger) {
  const auto current = diagnoser();
  return current && !happened() ? current->diagnose(label, trigger) : Diagnosis{};
}

void Failure::wait_until_propagated() const {
  if (const auto current = propagated_ ? nullptr : diagnoser()) current->wait_until_propagated();
  propagated_ = true;
}

void Failure::raise(Report report) {
  record(std::move(report));
  throw_first();
}

void Failure::check() const {
  if (happened()) throw_first();
}

void Failure::refresh() {
  std::optional<Report> published;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& known : notifiers_) {
      if (const auto notifier = known.lock(); notifier && !published) published = notifier->poll();
    }
  }
  if (published) adopt(std::move(*published));
}

void Failure::throw_first() const {
  // The other ranks must know first, because the caller may now exit or overwrite memory that they are reading.
  wait_until_propagated();
  if (report_.timed_out) throw TimeoutError(report_.message + local_consequence_, report_.culprits);
  throw GroupError(report_.message + local_consequence_, report_.culprits);
}

bool Wait::run(std::function<void()> call) const {
  BackgroundCall running(std::move(call));
  // Read the deadline again every 100 ms, because opening or closing a `TimeoutExtension` moves it.
  while (!running.ends_by(std::min(deadline(), Clock::now() + std::chrono::milliseconds(100)))) {
    if (Clock::now() >= deadline()) return false;
  }
  running.join();
  return true;
}

void Wait::time_out(std::string_view cause, std::vector<int> culprits) const {
  time_out_with(
      failure_.diagnose(label_, Trigger::timeout).finding.value_or(Finding{std::string(cause), std::move(culprits)}));
}

void Wait::time_out_waiting_for(std::vector<int> ranks) const {
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  const Diagnosis diagnosis = failure_.diagnose(label_, Trigger::timeout);
  if (diagnosis.finding) time_out_with(*diagnosis.finding);
  if (diagnosis.asked) time_out_with({"it has not finished"});
  time_out_with({"still waiting for " + name_ranks(ranks), ranks});
}

void Wait::time_out_with(Finding finding) const {
  if (finding.culprits.empty()) finding.cause += kCulpritUnknown;
  const std::string after =
      fmt::format("timed out after {:g} s", seconds(std::chrono::round<Timeout>(deadline() - start_)));
  std::string message = label_.step < 0
                            ? fmt::format("{} {}: {}", label_.text(), after, finding.cause)
                            : fmt::format("step {} {} in {}: {}", label_.step, after, label_.text(), finding.cause);
  failure_.raise({std::move(message), std::move(finding.culprits), true});
}

void Wait::fail_with_inquiry(std::string_view cause, std::vector<int> culprits) const {
  if (const auto finding = failure_.diagnose(label_, Trigger::error).finding; finding && finding->unrecoverable)
    fail(finding->cause, finding->culprits);
  fail(cause, std::move(culprits));
}

void Wait::fail(std::string_view cause, std::vector<int> culprits) const {
  failure_.raise({label_.failed(cause), std::move(culprits)});
}

std::string name_ranks(std::span<const int> ranks) {
  constexpr std::size_t kMostNamed = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += fmt::format("rank {}", ranks[i]);
  }
  if (ranks.size() > kMostNamed) text += fmt::format(" and {} more", ranks.size() - kMostNamed);
  return text;
}

RankGroups group_by_value(std::span<const std::optional<std::uint64_t>> answers) {
  RankGroups groups;
  std::map<std::uint64_t, std::size_t> group_of_value;
  for (std::size_t rank = 0; rank < answers.size(); ++rank) {
    const auto answer = answers[rank];
    if (!answer) continue;
    const std::size_t group = group_of_value.try_emplace(*answer, group_of_value.size()).first->second;
    groups.resize(group_of_value.size());
    groups[group].push_back(static_cast<int>(rank));
  }
  std::ranges::stable_sort(groups, std::greater(), &std::vector<int>::size);
  return groups;
}

std::vector<int> outvoted(const RankGroups& groups) {
  std::vector<int> ranks;
  for (const auto& group : std::span(groups).subspan(groups[0].size() == groups[1].size() ? 0 : 1)) {
    ranks.insert(ranks.end(), group.begin(), group.end());
  }
  std::ranges::sort(ranks);
  return ranks;
}

std::atomic<bool>& ranks_may_be_lost() {
  static std::atomic<bool> flag = false;
  return flag;
}

void keep_forever(std::shared_ptr<const void> owner) {
  // The list is never destroyed, so exit frees nothing in it, and it stays reachable, so leak checkers report nothing.
  static auto* const mutex = new std::mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(*mutex);
  kept->push_back(std::move(owner));
}

}  // namespace detail
}  // namespace gradsync
