#include "comm/health/monitor.hpp"

#include <condition_variable>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "comm/base/per_process.hpp"
#include "comm/health/monitor_thread.hpp"
#include "comm/health/side_protocol.hpp"

namespace gradsync::detail {

class Monitor::Task final : public Diagnoser, public MonitorThread::Task, public std::enable_shared_from_this<Task> {
 public:
  Task(const Context& context, std::unique_ptr<SideChannel> channel, const std::shared_ptr<MonitorThread>& thread)
      : context_(context), channel_(std::move(channel)), protocol_(context, channel_.get()), thread_(thread.get()) {}

  void start() {
    if (context_.size == 1) {
      if (channel_) channel_->leave();
      return;
    }
    {
      const std::lock_guard lock(mutex_);
      thread_->add(shared_from_this());
      running_ = true;
    }
    if (channel_) stop_at_exit();
  }

  /// Asks the thread to end this task, waits up to `kGrace`, and returns whether it has.
  bool signal_and_wait() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    wake();
    return changed_.wait_until(lock, Clock::now() + kGrace, [&] { return !running_; });
  }

  void stop() {
    signal_and_wait() ? channel_.reset() : thread_->note_stuck();
    const std::lock_guard lock(mutex_);
    thread_ = nullptr;
  }

  [[nodiscard]] SideChannel* channel() const { return channel_.get(); }

  Diagnosis diagnose(const Label& label, Trigger trigger) override {
    if (!has_channel_) return {};
    const auto subject = context_.recorder->find(label).value_or(FlightRecorder::Record{});
    std::unique_lock lock(mutex_);
    verdict_wanted_ = true;
    wake();
    changed_.wait_until(lock, Clock::now() + kLongestInquiry, [&] { return statuses_ || !running_; });
    if (!statuses_) return {.asked = true};
    const auto answered = [](const PeerStatus& peer) { return peer.reply == PeerStatus::Reply::answered; };
    return {judge(subject, context_.rank, *statuses_, trigger), true, std::ranges::all_of(*statuses_, answered)};
  }

  void group_failed(bool here) noexcept override {
    std::unique_lock lock(mutex_);
    failed_here_ = here;
    failed_ = true;
    wake();
    lock.unlock();
    const std::string& folder = context_.diagnostics.flight_record_folder;
    try {
      if (!folder.empty()) context_.recorder->write(folder, context_.rank, context_.size, *context_.failure);
    } catch (const std::exception& error) {
      context_.log.warn("the flight record was not written: {}", error.what());
    }
    lock.lock();
    written_ = true;
    changed_.notify_all();
    // Wait until the report is sent: `abort` throws nothing that would wait, and the process may exit right after.
    if (!MonitorThread::is_current()) changed_.wait_until(lock, Clock::now() + kGrace, [&] { return !running_; });
  }

  void wait_until_propagated() override {
    std::unique_lock lock(mutex_);
    changed_.wait_until(lock, Clock::now() + kGrace, [&] { return written_ && !running_; });
    const auto heard = ended_at_ + (3 * protocol_.period());
    lock.unlock();
    std::this_thread::sleep_until(heard);
  }

  Clock::duration poll(Clock::duration overslept) override {
    std::unique_lock lock(mutex_);
    if (stopping_ || failed_) {
      end(lock);
      return {};
    }
    const bool wanted = verdict_wanted_;
    lock.unlock();
    if (auto statuses = protocol_.poll(wanted, overslept)) {
      lock.lock();
      if (!statuses_) statuses_ = std::move(statuses);
      changed_.notify_all();
    }
    return wanted || protocol_.is_gathering() ? protocol_.period() / 2 : protocol_.period();
  }

 private:
  struct LiveMonitors {
    std::mutex mutex;
    std::vector<std::weak_ptr<Task>> tasks;
  };

  void wake() const {
    if (running_ && thread_ != nullptr) thread_->wake();
  }

  void end(std::unique_lock<std::mutex>& lock) {
    const bool failed = failed_;
    const bool failed_here = failed_here_;
    lock.unlock();
    if (failed_here) protocol_.announce_failure();
    if (!failed) protocol_.announce_departure();
    protocol_.leave();
    lock.lock();
    running_ = false;
    ended_at_ = Clock::now();
    changed_.notify_all();
  }

  // A program may call `exit` or `MPI_Finalize`, or return from `main`, with a group that it never released.
  void stop_at_exit() {
    channel_->before_closing([self = weak_from_this()] {
      if (const auto alive = self.lock()) alive->signal_and_wait();
    });
    [[maybe_unused]] static const int registered = std::atexit([] {
      const auto live = PerProcess<LiveMonitors>::get();
      if (!live) return;
      const std::lock_guard lock(live->mutex);
      for (const auto& known : live->tasks) {
        if (const auto alive = known.lock()) alive->signal_and_wait();
      }
    });
    live_monitors_ = PerProcess<LiveMonitors>::get_or_make();
    const std::lock_guard lock(live_monitors_->mutex);
    std::erase_if(live_monitors_->tasks, [](const auto& known) { return known.expired(); });
    live_monitors_->tasks.push_back(weak_from_this());
  }

  Context context_;
  std::unique_ptr<SideChannel> channel_;
  bool has_channel_ = channel_ != nullptr && context_.size > 1;
  /// Only the monitor thread uses the protocol, except for its `period`.
  SideProtocol protocol_;
  std::shared_ptr<LiveMonitors> live_monitors_;

  std::mutex mutex_;
  std::condition_variable changed_;
  /// The `Monitor` owns the thread, so this is null once that has been destroyed.
  MonitorThread* thread_;
  bool running_ = false;
  Clock::time_point ended_at_;
  bool stopping_ = false;
  bool failed_ = false;
  bool failed_here_ = false;
  bool written_ = false;
  /// Set when a failing wait needs the other ranks' statuses. It is never cleared, because the group fails next.
  bool verdict_wanted_ = false;
  std::optional<PeerStatuses> statuses_;
};

Monitor::Monitor(const Context& context, std::unique_ptr<SideChannel> channel, const Monitor* parent)
    : thread_(parent != nullptr ? parent->thread_ : std::make_shared<MonitorThread>()),
      task_(std::make_shared<Task>(context, std::move(channel), thread_)) {
  context.failure->set_diagnoser(task_);
  try {
    task_->start();
  } catch (const std::system_error& error) {
    context.failure->raise(
        {fmt::format("rank {} cannot start a thread: {}", context.rank, error.what()), {context.rank}});
  }
}

Monitor::~Monitor() { task_->stop(); }

bool Monitor::has_channel() const { return task_->channel() != nullptr; }

std::unique_ptr<SideChannel> Monitor::split_channel(int color, int rank, int size, const Wait& wait) const {
  return task_->channel() == nullptr ? nullptr : task_->channel()->split(color, rank, size, wait);
}

}  // namespace gradsync::detail
