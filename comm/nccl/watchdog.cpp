#include "comm/nccl/watchdog.hpp"

#include <pthread.h>

#include <iterator>
#include <tuple>

namespace gradsync::detail::nccl {

// The thread wakes by the clock, so a launch never pays for waking it. Callers that wait poll for themselves.
constexpr std::chrono::milliseconds kPeriod{20};

Watchdog::Watchdog(Context context, std::shared_ptr<Communicator> communicator, Stream stream)
    : context_(std::move(context)),
      communicator_(std::move(communicator)),
      stream_(stream),
      thread_([this] { run(); }) {}

Watchdog::~Watchdog() { stop(); }

void Watchdog::stop() noexcept {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::begin_operation() {
  const std::lock_guard lock(mutex_);
  if (spare_.empty()) spare_.emplace_back();
  spare_.front().start.record(stream_);
}

Ticket Watchdog::end_operation(const Label& label, const std::shared_ptr<Timing>& timing) {
  const std::lock_guard lock(mutex_);
  Flight& flight = spare_.front();
  flight.end.record(stream_);
  flight.label = label;
  flight.timing = timing;
  if (flights_.empty()) since_ = Clock::now();
  flights_.splice(flights_.end(), spare_, spare_.begin());
  return succeeded_ + flights_.size();
}

void Watchdog::watch(std::shared_ptr<void> pulse) {
  const std::lock_guard lock(mutex_);
  pulse_ = std::move(pulse);
}

void Watchdog::retire_locked() {
  // An aborted kernel exits normally, and its event fires over garbage. The failure is recorded before the abort, so
  // an event counts only if no failure is seen after it.
  while (!flights_.empty() && flights_.front().end.reached() && !context_.failure->happened()) {
    context_.recorder->advance(flights_.front().label, FlightRecorder::State::done);
    spare_.splice(spare_.end(), flights_, flights_.begin());
    ++succeeded_;
    since_ = Clock::now();
  }
}

void Watchdog::hold_back(Stream stream, Ticket ticket) {
  const std::lock_guard lock(mutex_);
  if (ticket <= succeeded_) return;
  context_.failure->check();
  const auto newer = static_cast<std::ptrdiff_t>(succeeded_ + flights_.size() - ticket);
  std::next(flights_.rbegin(), newer)->end.hold_back(stream);
}

bool Watchdog::done(Ticket ticket) {
  const std::lock_guard lock(mutex_);
  if (ticket > succeeded_) retire_locked();
  if (ticket > succeeded_) context_.failure->check();
  return ticket <= succeeded_;
}

void Watchdog::synchronize(Ticket ticket) {
  // The thread holds the deadline.
  std::ignore = poll_until(Clock::time_point::max(), [&] { return done(ticket); });
}

void Watchdog::quiesce() noexcept {
  std::unique_lock lock(mutex_);
  const Ticket last = succeeded_ + flights_.size();
  changed_.wait(lock, [&] { return stopping_ || aborted_ || (succeeded_ >= last && !context_.failure->happened()); });
}

// Leaves the mutex unlocked.
void Watchdog::check_deadline(std::unique_lock<std::mutex>& lock) {
  const auto now = Clock::now();
  retire_locked();
  changed_.notify_all();
  const bool busy = !flights_.empty();
  const Wait wait(*context_.failure, context_.timeout, busy ? flights_.front().label : Label(), since_);
  if (busy && flights_.front().start.reached())
    context_.recorder->advance(wait.label(), FlightRecorder::State::started);
  lock.unlock();
  if (busy && now >= wait.deadline())
    wait.time_out(fmt::format("it has not finished on the device of rank {}", context_.rank));
}

bool Watchdog::feel_pulse_locked() {
  if (!pulse_) return false;
  auto* const counters = static_cast<std::uint64_t*>(pulse_.get());
  const std::uint64_t ended = std::atomic_ref(counters[1]).load();
  const std::uint64_t begun = std::atomic_ref(counters[0]).load();
  if (std::exchange(beats_, begun + ended) != begun + ended) beats_since_ = Clock::now();
  return begun > ended;
}

void Watchdog::check_graphs() {
  std::unique_lock lock(mutex_);
  if (!feel_pulse_locked() || Clock::now() < beats_since_ + context_.timeout) return;
  lock.unlock();
  // No rank has a record of a replay, so only one that gives no answer can be blamed.
  const Finding finding = context_.failure->investigate({}, Occasion::error)
                              .value_or(Finding{fmt::format(
                                  "a collective in it has not finished on the device of rank {}", context_.rank)});
  context_.failure->raise(
      {fmt::format("a CUDA graph timed out after {:g} s: {}", seconds(context_.timeout), finding.cause),
       finding.culprits, true});
}

void Watchdog::run() {
  pthread_setname_np(pthread_self(), "gradsync-watch");
  try {
    cuda::adopt_thread(context_.device);
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kPeriod, [&] { return stopping_; })) {
      check_deadline(lock);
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
  const bool busy = !flights_.empty() || feel_pulse_locked();
  lock.unlock();
  if (busy) {
    // The application may be blocked on a stream, about to use garbage, and hear of the error only at its next call.
    context_.log.warn("aborting NCCL: {}", context_.failure->report().message);
    // An aborted kernel may pass garbage on as it exits, and so let the others' kernels finish.
    context_.failure->await_news_spread();
  }

  const auto deadline = Clock::now() + kGrace;
  const bool returned = run_until(deadline, [communicator = communicator_, device = context_.device] {
    cudaSetDevice(device.index());
    communicator->abort();
  });
  const bool at_rest =
      returned && poll_until(deadline, [&] { return cudaStreamQuery(cuda::native(stream_)) != cudaErrorNotReady; });

  lock.lock();
  if (!at_rest) {
    context_.failure->mark_memory_at_risk();
    for (const Flight& flight : flights_) keep_forever(flight.timing);
  }
  aborted_ = true;
  changed_.notify_all();
}

}  // namespace gradsync::detail::nccl
