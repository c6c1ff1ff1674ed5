#include "comm/nccl/watchdog.hpp"

#include <pthread.h>

#include "comm/nccl/checks.hpp"

namespace gradsync::detail::nccl {
namespace {

// The watchdog wakes on a timer, so that a launch never pays for waking it. Callers that wait do their own polling.
constexpr std::chrono::milliseconds kWatchPeriod{20};
/// CUDA queues about 1024 launches before a further one blocks.
constexpr std::size_t kMostQueueEntries = 896;

template <class Word>
Word read(Word& word) {
  return std::atomic_ref(word).load(std::memory_order_acquire);
}

/// The counter holds the low 32 bits of a recent ticket, so this comparison allows for wraparound.
bool has_reached(std::uint32_t& counter, Ticket ticket) {
  return static_cast<std::int32_t>(read(counter) - static_cast<std::uint32_t>(ticket)) >= 0;
}

}  // namespace

/// Sets `Signals::failed` for the kernels as soon as a failure is recorded, and so before any abort.
class Watchdog::DeviceNotifier final : public FailureNotifier {
 public:
  DeviceNotifier(std::shared_ptr<void> memory, int rank) : memory_(std::move(memory)), rank_(rank) {}

  [[nodiscard]] kernels::Signals& signals() const { return *static_cast<kernels::Signals*>(memory_.get()); }

  void publish(const Report& /*report*/) noexcept override { std::atomic_ref(signals().failed).store(1); }
  std::optional<Report> poll() override { return std::nullopt; }

  [[nodiscard]] std::string local_consequence() const override {
    const Ticket last = last_overwriting;
    if (!overwrites_in_graph && (last == 0 || has_reached(signals().ended, last))) return {};
    return fmt::format(". A broadcast or gather {} on rank {}, so weights that it writes to are invalid",
                       overwrites_in_graph ? "may have been running" : "had not finished", rank_);
  }

  std::atomic<Ticket> last_overwriting = 0;
  std::atomic<bool> overwrites_in_graph = false;

 private:
  std::shared_ptr<void> memory_;
  int rank_;
};

Watchdog::Watchdog(Context context, std::shared_ptr<Communicator> communicator, std::shared_ptr<void> signals,
                   std::function<bool()> device_idle)
    : context_(std::move(context)),
      communicator_(std::move(communicator)),
      alarm_(std::make_shared<DeviceNotifier>(std::move(signals), context_.rank)),
      signals_(alarm_->signals()),
      device_idle_(std::move(device_idle)) {
  context_.failure->add_notifier(alarm_);
  thread_ = std::thread([this] { run(); });
}

void Watchdog::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

Ticket Watchdog::ticket_to_wait_for() {
  const std::lock_guard lock(mutex_);
  if (queue_entries_ >= kMostQueueEntries) retire_locked();
  return queue_entries_ >= kMostQueueEntries ? succeeded_ + 1 : 0;
}

Ticket Watchdog::begin_operation(const Label& label, Kind kind) {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) retire_locked();
  if (spare_.empty()) spare_.emplace_back();
  spare_.front() = {label};
  if (in_flight_.empty()) since_ = Clock::now();
  in_flight_.splice(in_flight_.end(), spare_, spare_.begin());
  const Ticket ticket = succeeded_ + in_flight_.size();
  if (kind == Kind::overwriting && context_.size > 1) alarm_->last_overwriting = ticket;
  return ticket;
}

void Watchdog::end_operation(std::size_t queue_entries) {
  const std::lock_guard lock(mutex_);
  in_flight_.back().queue_entries = queue_entries;
  queue_entries_ += queue_entries;
}

void Watchdog::note_captured(Kind kind) {
  if (kind == Kind::overwriting && context_.size > 1) alarm_->overwrites_in_graph = true;
}

void Watchdog::retire_locked() {
  // An aborted kernel exits normally, and the stream goes on with corrupted data. `failed` is set before an abort and
  // by a check that fails, so an operation counts only if that is still clear after its end has been seen.
  while (!in_flight_.empty() && has_reached(signals_.ended, succeeded_ + 1) && read(signals_.failed) == 0) {
    context_.recorder->advance(in_flight_.front().label, FlightRecorder::State::done);
    queue_entries_ -= in_flight_.front().queue_entries;
    spare_.splice(spare_.end(), in_flight_, in_flight_.begin());
    ++succeeded_;
    since_ = Clock::now();
  }
}

bool Watchdog::succeeded(Ticket ticket) {
  if (ticket > succeeded_ && has_reached(signals_.ended, ticket)) {
    const std::lock_guard lock(mutex_);
    retire_locked();
  }
  if (ticket <= succeeded_) return true;
  context_.failure->check();
  return false;
}

void Watchdog::quiesce() noexcept {
  std::unique_lock lock(mutex_);
  const Ticket last = succeeded_ + in_flight_.size();
  retire_locked();
  changed_.wait(lock, [&] { return stopping_ || aborted_ || (succeeded_ >= last && !context_.failure->happened()); });
}

// Returns with the mutex unlocked.
void Watchdog::check_deadline(std::unique_lock<std::mutex>& lock) {
  const auto now = Clock::now();
  retire_locked();
  changed_.notify_all();
  const bool busy = !in_flight_.empty();
  const Wait wait(*context_.failure, context_.timeout, busy ? in_flight_.front().label : Label(), since_);
  // Recording the start lets the diagnosis tell a straggling GPU from one that is waiting for the straggler.
  if (busy && has_reached(signals_.started, succeeded_ + 1))
    context_.recorder->advance(wait.label(), FlightRecorder::State::started);
  lock.unlock();
  if (busy && now >= wait.deadline())
    wait.time_out(fmt::format("it has not finished on the device of rank {}", context_.rank));
}

void Watchdog::check_mismatch() {
  const std::uint64_t number = read(signals_.mismatch);
  if (number == 0) return;
  const auto record = context_.recorder->find({.record = number});
  if (!record) context_.wait({"a CUDA graph"}).fail("another rank has failed, or the ranks replayed different graphs");
  const Finding own = explain_mismatch(record->signature, signals_.seen, context_.rank, context_.size);
  // Stale data from an aborted peer also looks like a mismatch, so the other ranks' reports take precedence.
  const auto finding = context_.failure->diagnose(record->label, Trigger::error).finding;
  const Finding& best = finding && (finding->unrecoverable || record->signature.kind == Kind::token) ? *finding : own;
  context_.wait(record->label).fail(best.cause, best.culprits);
}

bool Watchdog::graph_running() {
  const std::uint64_t ended = read(signals_.ended_in_graphs);
  const std::uint64_t started = read(signals_.started_in_graphs);
  if (std::exchange(graph_progress_, started + ended) != started + ended) graph_progress_since_ = Clock::now();
  return started > ended;
}

void Watchdog::check_graphs() {
  if (!graph_running()) return;
  const Wait wait(*context_.failure, context_.timeout, {"a CUDA graph"}, graph_progress_since_);
  if (Clock::now() < wait.deadline()) return;
  // Replays leave no flight records, so only a rank that has exited or does not answer can be blamed.
  const Finding own{fmt::format("a collective in it has not finished on the device of rank {}", context_.rank)};
  wait.time_out_with(context_.failure->diagnose({}, Trigger::error).finding.value_or(own));
}

void Watchdog::run() {
  pthread_setname_np(pthread_self(), "gradsync-watch");
  try {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kWatchPeriod, [&] { return stopping_; })) {
      check_deadline(lock);
      check_mismatch();
      check_graphs();
      communicator_->check_health();
      context_.failure->refresh_and_check();
      lock.lock();
    }
    if (!context_.failure->happened()) return;
  } catch (...) {
    context_.failure->record_current_exception(context_.rank);
  }
  abort();
}

void Watchdog::abort() {
  std::unique_lock lock(mutex_);
  const bool busy = !in_flight_.empty() || graph_running();
  lock.unlock();
  if (busy) {
    // The application may be blocked on a stream, and hear of the error only at its next call.
    context_.log.warn("aborting NCCL: {}", context_.failure->report().message);
    // Aborting can let the other ranks' kernels finish with corrupted data. Their token check then fails without
    // knowing why, so this rank's error should reach them before the abort.
    context_.failure->wait_until_propagated();
  }

  const auto deadline = Clock::now() + kGrace;
  const auto stopped = std::make_shared<std::atomic<bool>>(false);
  const auto stop_device = [=, communicator = communicator_, alarm = alarm_, device = context_.device,
                            idle = device_idle_] {
    communicator->abort(device, [&] { std::atomic_ref(alarm->signals().released).store(1); });
    *stopped = poll_until(deadline, std::cref(idle));
  };
  if (!run_until(deadline, stop_device) || !*stopped) context_.failure->mark_memory_at_risk();

  lock.lock();
  aborted_ = true;
  changed_.notify_all();
}

}  // namespace gradsync::detail::nccl
