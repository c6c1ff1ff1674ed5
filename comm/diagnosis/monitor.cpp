#include "comm/diagnosis/monitor.hpp"

#include <pthread.h>

#include <bit>
#include <condition_variable>
#include <thread>

#include "comm/diagnosis/messages.hpp"
#include "comm/diagnosis/verdict.hpp"

namespace gradsync::detail {

using namespace std::chrono_literals;
using Topic = SideChannel::Topic;

namespace {

/// A rank that has not answered by then is taken to be silent.
constexpr Clock::duration kAnswerTime = 1s;
constexpr Clock::duration kLongestTurn = 700ms;
static_assert(kLongestTurn + (2 * kAnswerTime) < kGrace, "an inquiry must not look like being stuck");

}  // namespace

class Monitor::Desk final : public Investigator, public std::enable_shared_from_this<Desk> {
 public:
  Desk(Context context, std::unique_ptr<SideChannel> channel)
      : context_(std::move(context)), channel_(std::move(channel)), period_(channel_ ? channel_->period() : 100ms) {}

  void start() {
    if (context_.size == 1) return;
    const std::lock_guard lock(mutex_);
    thread_ = std::thread([self = shared_from_this()] { self->run(); });
    own_id_ = thread_.get_id();
    running_ = true;
  }

  void stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    changed_.notify_all();
    const bool ended = changed_.wait_for(lock, kGrace, [&] { return !running_; });
    lock.unlock();
    if (thread_.joinable()) ended ? thread_.join() : thread_.detach();
    if (ended) channel_.reset();
  }

  [[nodiscard]] SideChannel* channel() const { return channel_.get(); }

  std::optional<Finding> investigate(const Label& label, Occasion occasion) override {
    const auto subject = context_.recorder->find(label).value_or(FlightRecorder::Record{});
    std::unique_lock lock(mutex_);
    asked_ = true;
    changed_.notify_all();
    changed_.wait_for(lock, kLongestTurn + (2 * kAnswerTime), [&] { return final_answers_ || !running_; });
    if (!final_answers_ || final_answers_->empty()) return std::nullopt;
    return judge(subject, context_.rank, *final_answers_, occasion);
  }

  void group_failed(bool here) noexcept override {
    std::unique_lock lock(mutex_);
    to_announce_ = here;
    failed_ = true;
    changed_.notify_all();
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
    // `abort` throws nothing, and may be the process's last act too.
    if (std::this_thread::get_id() != own_id_) changed_.wait_for(lock, kAnswerTime, [&] { return !running_; });
  }

  void await_news_spread() override {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, 2 * kAnswerTime, [&] { return written_ && !running_; });
    const auto heard = ended_at_ + (3 * period_);
    lock.unlock();
    std::this_thread::sleep_until(heard);
  }

 private:
  void run() {
    pthread_setname_np(pthread_self(), "gradsync-side");
    while (pause(period_, false)) attempt([&] { attend(); });
    if (locked(to_announce_) && channel_) {
      attempt([&] {
        channel_->announce({Topic::failure, encode(context_.failure->report())});
        std::ignore = poll_until(Clock::now() + (kAnswerTime / 2), [&] { return channel_->flushed(); });
      });
    }
    const std::lock_guard lock(mutex_);
    running_ = false;
    ended_at_ = Clock::now();
    changed_.notify_all();
  }

  /// The group can do without its side channel, so trouble there is no reason to fail it.
  template <class Call>
  void attempt(Call call) {
    try {
      call();
    } catch (const std::exception& error) {
      if (!std::exchange(complained_, true)) context_.log.warn("the side channel does not work: {}", error.what());
      std::this_thread::sleep_for(period_);
    }
  }

  bool locked(const bool& flag) {
    const std::lock_guard lock(mutex_);
    return flag;
  }

  /// Returns false if the thread is to end. Unless it is `busy` with a final inquiry, a request for one cuts it short.
  bool pause(Clock::duration duration, bool busy) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, duration, [&] { return stopping_ || failed_ || (!busy && asked_ && !final_answers_); });
    return !stopping_ && !failed_;
  }

  void attend() {
    if (channel_) listen(nullptr);
    if (!locked(asked_)) {
      watch_for_stall();
    } else if (!inquired_) {
      inquired_ = true;
      Answers answers;
      if (channel_) attempt([&] { answers = inquire(true); });
      const std::lock_guard lock(mutex_);
      final_answers_ = std::move(answers);
      changed_.notify_all();
    }
  }

  void listen(Answers* answers) {
    for (const SideChannel::Message& message : channel_->receive(answers != nullptr)) {
      if (message.topic == Topic::failure) {
        context_.failure->adopt(decode<Report>(message.text));
      } else if (message.topic == Topic::question) {
        const auto question = decode<Question>(message.text);
        (question.final ? final_question_at_ : question_at_) = Clock::now();
        channel_->answer(question.asker, encode(Answer{context_.rank, context_.recorder->status()}));
      } else if (answers != nullptr) {
        auto answer = decode<Answer>(message.text);
        answers->at(static_cast<std::size_t>(answer.rank)) = std::move(answer.status);
      }
    }
  }

  /// Returns false if the inquiry that it is part of should be given up.
  template <class Done>
  bool listen_for(Clock::duration duration, bool final, Answers* answers, Done done) {
    // Counted in pauses and not by the clock, so that a rank that is itself starved of time blames nobody for that.
    for (auto left = duration; left > 0s && !done(); left -= period_ / 2) {
      if (!pause(period_ / 2, final) || (!final && locked(asked_))) return false;
      listen(answers);
    }
    return true;
  }

  // All ranks that wait come here at about the same time. They take turns, twice as many in each, and leave it to one
  // that has asked already, so that a large group does not send a message between every two ranks.
  Answers inquire(bool final) {
    const auto another_asked = [&, since = Clock::now() - (2 * kAnswerTime)] {
      return final_question_at_ > since || (!final && question_at_ > since);
    };
    const auto turn =
        std::min(kLongestTurn, period_ * static_cast<int>(std::bit_width(static_cast<unsigned>(context_.rank))));
    if (!listen_for(turn, final, nullptr, another_asked)) return {};
    if (another_asked()) {
      if (final) listen_for(2 * kAnswerTime, final, nullptr, [] { return false; });
      return {};
    }
    Answers answers(static_cast<std::size_t>(context_.size));
    answers[static_cast<std::size_t>(context_.rank)] = context_.recorder->status();
    channel_->announce({Topic::question, encode(Question{context_.rank, final})});
    const auto complete = [&] { return std::ranges::all_of(answers, &std::optional<Status>::has_value); };
    return listen_for(kAnswerTime, final, &answers, complete) ? answers : Answers();
  }

  void watch_for_stall() {
    const auto subject = context_.recorder->oldest_unfinished();
    const std::uint64_t number = subject ? subject->label.record : 0;
    if (std::exchange(watched_, number) != number) {
      watched_since_ = Clock::now();
      warned_ = false;
    }
    const auto patience = std::min<Timeout>(context_.timeout / 3, 30s);
    if (!subject || warned_ || Clock::now() - watched_since_ < patience) return;
    warned_ = true;

    std::optional<Finding> finding;
    if (channel_) {
      const Answers answers = inquire(false);
      if (answers.empty()) return;
      finding = judge(*subject, context_.rank, answers, Occasion::stall);
    }
    if (finding && finding->hopeless) {
      context_.failure->record({subject->label.failed(finding->cause), finding->culprits});
    } else if (const auto still = context_.recorder->find(subject->label);
               finding || (still && still->state != FlightRecorder::State::done)) {
      context_.log.warn("{} has waited {:.3g} s of {:g}{}", subject->label.text_with_step(), seconds(patience),
                        seconds(context_.timeout), finding ? ": " + finding->cause : "");
    }
  }

  Context context_;
  std::unique_ptr<SideChannel> channel_;
  Clock::duration period_;
  std::thread thread_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool running_ = false;
  Clock::time_point ended_at_;
  bool stopping_ = false;
  bool failed_ = false;
  bool to_announce_ = false;
  bool written_ = false;
  std::thread::id own_id_;
  /// A wait has failed, and its thread needs the others' answers. That happens once: the group fails next.
  bool asked_ = false;
  std::optional<Answers> final_answers_;

  // The thread's own.
  bool inquired_ = false;
  bool complained_ = false;
  Clock::time_point question_at_;
  Clock::time_point final_question_at_;
  std::uint64_t watched_ = 0;
  Clock::time_point watched_since_;
  bool warned_ = false;
};

Monitor::Monitor(const Context& context, std::unique_ptr<SideChannel> channel)
    : desk_(std::make_shared<Desk>(context, std::move(channel))) {
  context.failure->assign(desk_);
  desk_->start();
}

Monitor::~Monitor() { desk_->stop(); }

bool Monitor::has_channel() const { return desk_->channel() != nullptr; }

std::unique_ptr<SideChannel> Monitor::split_channel(int color, int rank, int size, const Wait& wait) const {
  return desk_->channel() == nullptr ? nullptr : desk_->channel()->split(color, rank, size, wait);
}

}  // namespace gradsync::detail
