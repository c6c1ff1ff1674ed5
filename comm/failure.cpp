#include "comm/failure.hpp"

#include <fmt/core.h>

#include <algorithm>

#include <gradsync/error.hpp>

namespace gradsync {

GroupError::GroupError(const std::string& message, std::vector<int> culprits)
    : Error(message), culprits_(std::move(culprits)) {}

const std::vector<int>& GroupError::culprits() const noexcept { return culprits_; }

namespace detail {

void Failure::listen_to(const std::shared_ptr<SideChannel>& channel) {
  const std::lock_guard lock(mutex_);
  std::erase_if(channels_, [](const auto& known) { return known.expired(); });
  channels_.push_back(channel);
}

bool Failure::record(Report report) {
  const std::lock_guard lock(mutex_);
  if (happened()) return false;
  report_ = std::move(report);
  for (const auto& known : channels_) {
    if (const auto channel = known.lock()) channel->publish(report_);
  }
  // Only now may a caller see the error, and so start to overwrite memory that other ranks were reading.
  happened_.store(true, std::memory_order_release);
  return true;
}

bool Failure::record_current_exception(int rank) {
  try {
    throw;
  } catch (const std::exception& error) {
    return record({fmt::format("rank {} failed: {}", rank, error.what()), {rank}});
  } catch (...) {
    return record({fmt::format("rank {} failed with an unknown exception", rank), {rank}});
  }
}

void Failure::raise(Report report) {
  record(std::move(report));
  throw_first();
}

void Failure::check() const {
  if (happened()) throw_first();
}

void Failure::refresh() {
  std::optional<Report> news;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& known : channels_) {
      if (const auto channel = known.lock(); channel && !news) news = channel->poll();
    }
  }
  if (news) record(std::move(*news));
}

void Failure::throw_first() const {
  if (report_.timed_out) throw TimeoutError(report_.message, report_.culprits);
  throw GroupError(report_.message, report_.culprits);
}

std::string Label::text() const { return index < 0 ? what : fmt::format("{} {}", what, index); }

void Wait::time_out(std::string_view cause, std::vector<int> culprits) const {
  const double seconds = std::chrono::duration<double>(timeout_).count();
  std::string message = label_.step < 0 ? fmt::format("{} timed out after {:g} s: {}", label_.text(), seconds, cause)
                                        : fmt::format("step {} timed out after {:g} s in {}: {}", label_.step, seconds,
                                                      label_.text(), cause);
  failure_.raise({std::move(message), std::move(culprits), true});
}

void Wait::time_out_waiting_for(std::vector<int> ranks) const {
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  const std::string cause = "still waiting for " + name_ranks(ranks);
  time_out(cause, std::move(ranks));
}

void Wait::fail(std::string_view cause, std::vector<int> culprits) const {
  std::string message = label_.step < 0 ? fmt::format("{} failed: {}", label_.text(), cause)
                                        : fmt::format("step {} failed in {}: {}", label_.step, label_.text(), cause);
  failure_.raise({std::move(message), std::move(culprits)});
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

void keep_forever(std::shared_ptr<const void> owner) {
  // Reachable to the end, so that leak checkers stay quiet; never destroyed, so that exit does not release it.
  static auto* const mutex = new std::mutex;
  static auto* const kept = new std::vector<std::shared_ptr<const void>>;
  const std::lock_guard lock(*mutex);
  kept->push_back(std::move(owner));
}

}  // namespace detail
}  // namespace gradsync
