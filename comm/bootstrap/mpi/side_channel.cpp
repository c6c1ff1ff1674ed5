#include "comm/bootstrap/mpi/side_channel.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "comm/bootstrap/mpi/before_finalize.hpp"
#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/mailbox.hpp"
#include "comm/bootstrap/mpi/retire.hpp"

namespace gradsync::detail::mpi {
namespace {

using namespace std::chrono_literals;

/// A departure is sent only to ranks this near, so that a normal shutdown does not cost a message for every pair.
constexpr int kDepartureReach = 16;

std::unique_ptr<SideChannel> split_channel(MPI_Comm parent, int color, int key, const Wait& wait);

class MpiChannel final : public SideChannel {
 public:
  MpiChannel(MPI_Comm own, Clock::duration finalize_timeout)
      : communicator_(own), finalize_timeout_(finalize_timeout), mailbox_(std::make_shared<Mailbox>(own)) {
    MPI_Comm_rank(own, &rank_);
    MPI_Comm_size(own, &size_);
  }

  void announce(const Message& message) override {
    const auto text = std::make_shared<const std::string>(message.text);
    const std::lock_guard lock(mutex_);
    for (int peer = 0; mailbox_ && peer < size_; ++peer) {
      const int distance = std::min(std::abs(peer - rank_), size_ - std::abs(peer - rank_));
      const bool in_reach = message.topic != Topic::departure || distance <= kDepartureReach;
      if (peer != rank_ && in_reach) mailbox_->send(peer, message.topic, text);
    }
  }

  void answer(int asker, const std::string& text) override {
    const std::lock_guard lock(mutex_);
    if (!mailbox_) return;
    // Forward the departures too, because the asker may be beyond `kDepartureReach` of the ranks that left.
    for (const auto& departure : departures_) mailbox_->send(asker, Topic::answer, departure);
    mailbox_->send(asker, Topic::answer, std::make_shared<const std::string>(text));
  }

  std::vector<Message> receive(std::span<const int> /*awaited*/) override {
    const std::lock_guard lock(mutex_);
    auto messages = mailbox_ ? mailbox_->receive() : std::vector<Message>();
    for (const Message& message : messages) {
      if (message.topic == Topic::departure) departures_.push_back(std::make_shared<const std::string>(message.text));
    }
    return messages;
  }

  bool flushed() override {
    const std::lock_guard lock(mutex_);
    return !mailbox_ || mailbox_->flushed();
  }

  [[nodiscard]] Clock::duration period() const override { return 20ms; }

  void before_closing(std::function<void()> action) override { before_closing_ = std::move(action); }

  std::unique_ptr<SideChannel> split(int color, int rank, int /*size*/, const Wait& wait) override {
    auto part = split_channel(communicator_, color, rank, wait);
    if (part || color < 0) return part;
    split_unfinished_ = true;
    wait.time_out("not every rank has made the call");
  }

 private:
  void close() noexcept {
    if (before_closing_) before_closing_();
    const std::lock_guard lock(mutex_);
    bool failed = split_unfinished_;
    try {
      // Flush now: MPI makes progress only inside its calls, and this rank may make no other for a long time.
      std::ignore = poll_until(Clock::now() + 500ms, [&] {
        mailbox_->receive();
        return mailbox_->carried_failure() || mailbox_->flushed();
      });
    } catch (const std::exception&) {
      failed = true;
    }
    retire(communicator_, {.finalize_timeout = finalize_timeout_,
                           .mailbox = std::move(mailbox_),
                           .in_use = split_unfinished_,
                           .failed = failed});
  }

  /// `close` takes this mutex, so that MPI_Finalize cannot proceed while another thread is in one of these calls.
  std::mutex mutex_;
  MPI_Comm communicator_;
  Clock::duration finalize_timeout_;
  int rank_ = 0;
  int size_ = 0;
  /// The mailbox is null once the channel is closed.
  std::shared_ptr<Mailbox> mailbox_;
  std::vector<std::shared_ptr<const std::string>> departures_;
  std::function<void()> before_closing_;
  std::atomic<bool> split_unfinished_ = false;
  BeforeFinalize finalizing_{[this] { close(); }};
};

/// Returns null if `color` is negative or the split times out.
std::unique_ptr<SideChannel> split_channel(MPI_Comm parent, int color, int key, const Wait& wait) {
  const auto finalize_timeout = std::max<Clock::duration>(wait.deadline() - Clock::now(), kGrace);
  const auto own = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  const bool in_time = run_collective(parent, wait, [=] {
    check(MPI_Comm_split(parent, color < 0 ? MPI_UNDEFINED : color, key, own.get()), "MPI_Comm_split");
    if (color >= 0) check(MPI_Comm_set_errhandler(*own, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  });
  return in_time && color >= 0 ? std::make_unique<MpiChannel>(*own, finalize_timeout) : nullptr;
}

}  // namespace

std::unique_ptr<SideChannel> make_side_channel(MPI_Comm parent, const Wait& wait) {
  auto channel = split_channel(parent, 0, 0, wait);
  if (!channel) time_out_with_roll_call(parent, wait);
  return channel;
}

}  // namespace gradsync::detail::mpi
