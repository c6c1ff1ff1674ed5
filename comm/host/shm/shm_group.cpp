#include "comm/host/shm/shm_group.hpp"

#include <fmt/core.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <thread>

namespace gradsync::detail::host {
namespace {

using namespace std::chrono_literals;

// The barrier is one 32-bit word: a failure flag in bit 0, and above it the count of all arrivals so far. No rank can
// arrive once the flag is set, so either all ranks pass a barrier or none does. A straggler therefore never trusts data
// from a rank that has timed out and may be overwriting its gradients.
constexpr std::uint32_t kFailed = 1;
constexpr std::uint32_t kArrival = 2;

// Each rank's part holds its `RankState`, then the `SharedState` (used in the first part only), two `Letter`s, and
// its staging area.
constexpr std::size_t kSharedStateOffset = 256;
constexpr std::size_t kLettersOffset = 8192;
constexpr std::size_t kStagingOffset = kLettersOffset + (2 * ShmGroup::kParcelBytes) + 4096;

// Ranks that run in lockstep arrive within this time, so they spin for it before they sleep.
constexpr auto kSpin = 200us;
// This many reads of the barrier take about as long as yielding once.
constexpr int kSpinReads = 1000;

void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace

struct ShmGroup::RankState {
  std::atomic<std::uint32_t> barriers;
};

/// A rank has two, which alternate, because a fast rank may write its next one while a slow rank still reads this one.
/// The start of the parcel shares a cache line with the header.
struct alignas(64) ShmGroup::Letter {
  OpHeader header;
  alignas(32) std::array<std::byte, kParcelBytes> parcel;
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): the barrier has a cache line to itself
struct ShmGroup::SharedState {
  std::atomic<std::uint32_t> state;
  std::atomic<std::uint32_t> sleepers;

  alignas(64) std::atomic<bool> report_claimed;
  std::atomic<bool> report_written;
  bool timed_out;
  std::size_t culprit_count;
  std::array<int, 512> culprits;
  std::array<char, 4096> message;
};

std::shared_ptr<ShmGroup> ShmGroup::make(Transport& transport, std::size_t staging_bytes, const Wait& wait,
                                         std::error_code& error) {
  static_assert(sizeof(RankState) <= kSharedStateOffset && kSharedStateOffset + sizeof(SharedState) <= kLettersOffset);
  static_assert(kLettersOffset + (2 * sizeof(Letter)) <= kStagingOffset);
  auto memory = SharedMemory::map(transport, kStagingOffset + staging_bytes, SharedMemory::Use::library, wait, error);
  return std::shared_ptr<ShmGroup>(memory ? new ShmGroup(transport.hosts(), std::move(memory)) : nullptr);
}

ShmGroup::ShmGroup(const Hosts& hosts, std::shared_ptr<SharedMemory> memory)
    : ranks_(hosts.local_ranks()), self_(hosts.local_rank), memory_(std::move(memory)) {}

ShmGroup::SharedState& ShmGroup::shared_state() const {
  return *reinterpret_cast<SharedState*>(memory_->part(0) + kSharedStateOffset);
}
ShmGroup::RankState& ShmGroup::state_of(std::size_t index) const {
  return *reinterpret_cast<RankState*>(memory_->part(index));
}
ShmGroup::Letter& ShmGroup::letter_of(std::size_t index, std::uint32_t exchange) const {
  return reinterpret_cast<Letter*>(memory_->part(index) + kLettersOffset)[exchange % 2];
}
std::byte* ShmGroup::staging_area(std::size_t local_rank) const { return memory_->part(local_rank) + kStagingOffset; }

bool ShmGroup::passed(std::uint32_t state) const {
  const std::uint32_t goal = barriers_ * static_cast<std::uint32_t>(size()) * kArrival;
  return static_cast<std::int32_t>(state - goal) >= 0;
}

void ShmGroup::barrier(const Wait& wait) {
  SharedState& shared = shared_state();
  state_of(self_).barriers.store(++barriers_, std::memory_order_relaxed);
  std::uint32_t state = shared.state.load();
  while ((state & kFailed) == 0 && !shared.state.compare_exchange_weak(state, state + kArrival)) {
  }
  if ((state & kFailed) == 0 && passed(state + kArrival)) {
    if (shared.sleepers.load() > 0) futex(shared.state, FUTEX_WAKE, INT_MAX);
    return;
  }
  for (int read = 0; read < kSpinReads; ++read) {
    if (passed(shared.state.load())) return;
  }
  for (const auto end = Clock::now() + kSpin; Clock::now() < end; std::this_thread::yield()) {
    if (passed(shared.state.load())) return;
  }
  sleep_until_passed(wait);
}

void ShmGroup::sleep_until_passed(const Wait& wait) const {
  // A failure on this host wakes sleepers at once. The limit is for the deadline, and for failures on other hosts.
  constexpr timespec kLongestSleep{.tv_sec = 0, .tv_nsec = 50'000'000};
  SharedState& shared = shared_state();
  while (true) {
    const bool overdue = Clock::now() >= wait.deadline();
    const std::uint32_t state = shared.state.load();
    if (passed(state)) return;
    wait.failure().refresh_and_check();
    if (overdue) break;
    ++shared.sleepers;
    futex(shared.state, FUTEX_WAIT, state, &kLongestSleep);
    --shared.sleepers;
    if (passed(shared.state.load())) return;
  }
  std::vector<int> stragglers;
  for (std::size_t index = 0; index < size(); ++index) {
    if (state_of(index).barriers.load(std::memory_order_relaxed) != barriers_) stragglers.push_back(ranks_[index]);
  }
  wait.time_out_waiting_for(std::move(stragglers));
}

bool ShmGroup::exchange_headers(const OpHeader& header, const Wait& wait) {
  letter_of(self_, exchanges_++).header = header;
  // The last rank to arrive, for which all others wait, then gets their letters while it passes the barrier.
  for (std::size_t index = 0; index < size(); ++index) __builtin_prefetch(&last_header(index));
  barrier(wait);

  const OpHeader& first = last_header(0);
  bool same_placement = first.placement != 0;
  for (std::size_t index = 1; index < size(); ++index) {
    const OpHeader& other = last_header(index);
    if (other.digest != first.digest) {
      wait.fail_with_inquiry(fmt::format("rank {} and rank {} issued different operations", ranks_[0], ranks_[index]),
                             {ranks_[0], ranks_[index]});
    }
    same_placement = same_placement && other.placement == first.placement;
  }
  return same_placement;
}

const OpHeader& ShmGroup::last_header(std::size_t index) const { return letter_of(index, exchanges_ - 1).header; }
std::byte* ShmGroup::next_parcel() const { return letter_of(self_, exchanges_).parcel.data(); }
const std::byte* ShmGroup::last_parcel(std::size_t index) const {
  return letter_of(index, exchanges_ - 1).parcel.data();
}

void ShmGroup::publish(const Report& report) noexcept {
  SharedState& shared = shared_state();
  if (!shared.report_claimed.exchange(true)) {
    shared.timed_out = report.timed_out;
    shared.culprit_count = std::min(report.culprits.size(), shared.culprits.size());
    std::copy_n(report.culprits.begin(), shared.culprit_count, shared.culprits.begin());
    report.message.copy(shared.message.data(), shared.message.size() - 1);
    shared.report_written = true;
  }
  shared.state.fetch_or(kFailed);
  futex(shared.state, FUTEX_WAKE, INT_MAX);
}

std::optional<Report> ShmGroup::poll() {
  const SharedState& shared = shared_state();
  if (!shared.report_written) return std::nullopt;
  return Report{shared.message.data(),
                {shared.culprits.begin(), shared.culprits.begin() + shared.culprit_count},
                shared.timed_out};
}

}  // namespace gradsync::detail::host
