#include "comm/host/worker.hpp"

#include <pthread.h>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <cfenv>
#include <condition_variable>
#include <list>
#include <map>
#include <system_error>

namespace gradsync::detail::host {
namespace {

// A caller that has run an operation inline will probably do so again, so for this long `submit` does not wake the
// worker, which polls instead.
constexpr std::chrono::microseconds kWorkerPollPeriod{250};
constexpr std::chrono::seconds kWorkerIdleLimit{1};
constexpr Clock::duration kUserCodeGrace = std::chrono::seconds(1);

/// While it lives, this thread rounds to nearest and keeps subnormal numbers, as the reference bits assume.
class DefaultRounding {
 public:
  DefaultRounding() {
#if defined(__x86_64__)
    // Changing the environment takes a fifth of a small allreduce, and it is nearly always right already.
    if ((_mm_getcsr() & ~_MM_EXCEPT_MASK) == _MM_MASK_MASK) return;
#endif
    std::fegetenv(&callers_.emplace());
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() {
    if (callers_) std::fesetenv(&*callers_);
  }
  DefaultRounding(const DefaultRounding&) = delete;
  DefaultRounding& operator=(const DefaultRounding&) = delete;

 private:
  std::optional<std::fenv_t> callers_;
};

}  // namespace

struct Worker::Queue {
  struct Job {
    Operation operation;
    Signature signature;
  };

  Context context;
  std::shared_ptr<Engine> engine;
  Lifetime lifetime;

  std::mutex mutex{};
  std::condition_variable has_work{};
  std::condition_variable has_ended{};
  /// The operations that have not ended, oldest first. Only the first can be running.
  std::list<Job> pending{};
  /// Finished jobs by label. Each operation of a step reuses one whose vectors fit it, so that nothing is allocated.
  std::map<std::pair<const char*, std::int64_t>, std::list<Job>> spare{};
  Ticket submitted = 0;
  Ticket ended = 0;
  Ticket succeeded = 0;
  /// When the first pending operation became the first.
  Clock::time_point since{};
  /// What `op::Compute::progress` last returned.
  std::uint64_t progress = 0;
  bool has_thread = false;
  bool running = false;
  bool device_adopted = false;
  bool ran_inline = false;
  bool polling = false;
  bool stopping = false;
  bool stuck = false;
};

Worker::Worker(const Context& context, std::shared_ptr<Engine> engine, Lifetime lifetime)
    : queue_(new Queue{context, std::move(engine), lifetime}) {
  const std::lock_guard lock(queue_->mutex);
  if (lifetime == Lifetime::permanent) start_thread();
}

Worker::~Worker() {
  const bool idle = quiesce();
  {
    const std::lock_guard lock(queue_->mutex);
    queue_->stopping = true;
  }
  queue_->has_work.notify_one();
  if (thread_.joinable()) idle ? thread_.join() : thread_.detach();
}

void Worker::start_thread() {
  if (queue_->has_thread) return;
  if (thread_.joinable()) thread_.join();
  try {
    thread_ = std::thread([queue = queue_] { run(*queue); });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot start the thread that runs the group's operations");
  }
  queue_->has_thread = true;
  queue_->device_adopted = false;
}

void Worker::run(Queue& queue) {
  pthread_setname_np(pthread_self(), "gradsync-worker");
  // Linux would otherwise let this thread take the core from the hook that wakes it, and backward would stand still.
  const sched_param priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
  // A new thread inherits flush-to-zero and the rounding mode, and the reference bits assume neither.
  std::fesetenv(FE_DFL_ENV);

  std::unique_lock lock(queue.mutex);
  while (!queue.stopping || !queue.pending.empty()) {
    if (!queue.pending.empty() && !queue.running) {
      run_first(queue, lock);
    } else if (std::exchange(queue.ran_inline, false)) {
      queue.polling = true;
      queue.has_work.wait_for(lock, kWorkerPollPeriod);
      queue.polling = false;
    } else if (queue.lifetime == Lifetime::permanent) {
      queue.has_work.wait(lock);
    } else if (queue.has_work.wait_for(lock, kWorkerIdleLimit) == std::cv_status::timeout && queue.pending.empty()) {
      break;
    }
  }
  queue.has_thread = false;
}

void Worker::run_first(Queue& queue, std::unique_lock<std::mutex>& lock) {
  const Context& context = queue.context;
  const auto& [operation, signature] = queue.pending.front();
  const Wait wait(*context.failure, context.timeout, operation.label, queue.since);
  const bool first_on_device = !operation.device.is_host() && !std::exchange(queue.device_adopted, true);
  queue.running = true;
  lock.unlock();

  bool succeeded = false;
  try {
    context.failure->check();
    if (first_on_device) queue.engine->bridge()->adopt_thread();
    queue.engine->execute(operation, signature, wait);
    succeeded = true;
  } catch (...) {
    context.failure->record_current_exception(context.rank);
    queue.engine->abandon();
  }

  lock.lock();
  queue.running = false;
  ++queue.ended;
  if (succeeded) queue.succeeded = queue.ended;
  std::list<Queue::Job>& spare = queue.spare[{operation.label.what, operation.label.index}];
  spare.splice(spare.end(), queue.pending, queue.pending.begin());
  queue.since = Clock::now();
  queue.has_ended.notify_all();
}

void Worker::run_inline(std::unique_lock<std::mutex>& lock, Ticket ticket) {
  Queue& queue = *queue_;
  // With a device, even cleaning up after a failure calls CUDA.
  const auto can_run = [&] {
    return queue.ended < ticket && !queue.running && queue.engine->bridge() == nullptr &&
           queue.engine->can_run_inline(queue.pending.front().operation, queue.pending.front().signature);
  };
  if (!can_run()) return;
  const DefaultRounding rounding;
  queue.ran_inline = true;
  while (can_run()) run_first(queue, lock);
  if (!queue.pending.empty()) queue.has_work.notify_one();
}

Ticket Worker::submit(const Operation& operation, const Label& label, const Signature& signature) {
  Queue& queue = *queue_;
  std::unique_lock lock(queue.mutex);
  start_thread();
  if (!operation.device.is_host()) queue.engine->bridge()->mark();
  std::list<Queue::Job>& spare = queue.spare[{label.what, label.index}];
  if (spare.empty()) spare.emplace_back();
  Queue::Job& job = spare.front();
  job.operation = operation;
  if (Copies* copies = job.operation.copies()) copies->loads.reserve(operation.copies()->loads.capacity());
  job.operation.label = label;
  job.signature = signature;
  if (queue.pending.empty()) queue.since = Clock::now();
  queue.pending.splice(queue.pending.end(), spare, spare.begin());
  const Ticket ticket = ++queue.submitted;
  const bool wakes = !queue.polling && !queue.running;
  lock.unlock();
  if (wakes) queue.has_work.notify_one();
  return ticket;
}

// The worker enforces the deadlines itself. The later one here catches a worker that is stuck in a library call.
bool Worker::await_end(std::unique_lock<std::mutex>& lock, Ticket ticket) {
  Queue& queue = *queue_;
  const Context& context = queue.context;
  if (queue.ended < ticket && queue.polling) queue.has_work.notify_one();
  const auto entered = queue.ended < ticket ? Clock::now() : Clock::time_point();
  auto patience_ends = Clock::time_point::max();
  while (queue.ended < ticket && !queue.stuck) {
    const Operation& operation = queue.pending.front().operation;
    const auto* compute = std::get_if<op::Compute>(&operation.body);
    const bool runs_user_code = compute != nullptr && compute->progress;
    if (const auto seen = runs_user_code ? compute->progress() : queue.progress;
        std::exchange(queue.progress, seen) != seen)
      queue.since = Clock::now();
    // The deadline moves with each operation, and both ways with a `TimeoutExtension`.
    const auto deadline = Wait(*context.failure, context.timeout, {}, queue.since).deadline();
    const auto now = Clock::now();
    // The user's code does not watch for a failure, so it gets only a moment to return after one.
    if (runs_user_code && context.failure->happened()) patience_ends = std::min(patience_ends, now + kUserCodeGrace);
    const auto limit = std::min(std::max(deadline, entered) + kLongestInquiry + kGrace,
                                runs_user_code ? patience_ends : Clock::time_point::max());
    if (now < limit) {
      queue.has_ended.wait_until(
          lock,
          std::min<Clock::time_point>(limit, now + (runs_user_code ? kUserCodeGrace / 10 : Clock::duration(kGrace))));
      continue;
    }
    queue.stuck = true;
    context.failure->mark_memory_at_risk();
    const std::string place =
        runs_user_code ? "its own code" : fmt::format("{} or CUDA", queue.engine->transport().names().library);
    context.failure->record(
        {fmt::format("{} timed out: rank {} is stuck inside {}", operation.label.text(), context.rank, place),
         {context.rank},
         true});
  }
  return queue.ended >= ticket;
}

void Worker::wait(Ticket ticket) {
  std::unique_lock lock(queue_->mutex);
  run_inline(lock, ticket);
  await_end(lock, ticket);
  if (queue_->succeeded < ticket) queue_->context.failure->check();
}

bool Worker::done(Ticket ticket) {
  const std::lock_guard lock(queue_->mutex);
  if (queue_->succeeded >= ticket) return true;
  if (queue_->ended >= ticket || queue_->stuck) queue_->context.failure->check();
  return false;
}

bool Worker::quiesce() noexcept {
  std::unique_lock lock(queue_->mutex);
  return await_end(lock, queue_->submitted);
}

}  // namespace gradsync::detail::host
