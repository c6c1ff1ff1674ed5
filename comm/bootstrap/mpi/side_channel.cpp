#include "comm/bootstrap/mpi/side_channel.hpp"

#include <algorithm>
#include <mutex>

#include "comm/bootstrap/link_channel.hpp"
#include "comm/bootstrap/mpi/before_finalize.hpp"
#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/mailbox.hpp"
#include "comm/bootstrap/mpi/retire.hpp"

namespace gradsync::detail::mpi {
namespace {

using namespace std::chrono_literals;

class MpiLinks final : public Links {
 public:
  MpiLinks(MPI_Comm own, Clock::duration finalize_timeout)
      : communicator_(own), finalize_timeout_(finalize_timeout), mailbox_(std::make_shared<Mailbox>(own)) {}

  void send(int peer, const std::shared_ptr<const std::string>& bytes) override {
    const std::lock_guard lock(mutex_);
    if (mailbox_) mailbox_->send(peer, bytes);
  }

  std::vector<Packet> receive() override {
    const std::lock_guard lock(mutex_);
    return mailbox_ ? mailbox_->receive() : std::vector<Packet>();
  }

  bool flushed() override {
    const std::lock_guard lock(mutex_);
    return !mailbox_ || mailbox_->flushed();
  }

  void note_failure() override {
    const std::lock_guard lock(mutex_);
    if (mailbox_) mailbox_->note_failure();
  }

  void before_closing(std::function<void()> action) override { before_closing_ = std::move(action); }

 private:
  void close() noexcept {
    if (before_closing_) before_closing_();
    const std::lock_guard lock(mutex_);
    bool failed = false;
    try {
      // Flush now: MPI makes progress only inside its calls, and this rank may make no other for a long time.
      std::ignore = poll_until(Clock::now() + 500ms, [&] {
        mailbox_->receive();
        return mailbox_->saw_failure() || mailbox_->flushed();
      });
    } catch (const std::exception&) {
      failed = true;
    }
    retire(communicator_, {.finalize_timeout = finalize_timeout_, .mailbox = std::move(mailbox_), .failed = failed});
  }

  /// `close` takes this mutex, so that MPI_Finalize cannot proceed while another thread is in one of these calls.
  std::mutex mutex_;
  MPI_Comm communicator_;
  Clock::duration finalize_timeout_;
  /// The mailbox is null once the links are closed.
  std::shared_ptr<Mailbox> mailbox_;
  std::function<void()> before_closing_;
  BeforeFinalize finalizing_{[this] { close(); }};
};

}  // namespace

std::unique_ptr<SideChannel> make_side_channel(MPI_Comm parent, const Wait& wait) {
  const auto finalize_timeout = std::max<Clock::duration>(wait.deadline() - Clock::now(), kGrace);
  const auto own = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  const bool in_time = run_collective(parent, wait, [=] {
    check(MPI_Comm_split(parent, 0, 0, own.get()), "MPI_Comm_split");
    check(MPI_Comm_set_errhandler(*own, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  });
  if (!in_time) time_out_with_roll_call(parent, wait);
  Place place;
  MPI_Comm_rank(*own, &place.rank);
  MPI_Comm_size(*own, &place.size);
  return std::make_unique<LinkChannel>(std::make_unique<MpiLinks>(*own, finalize_timeout), place.rank, place.size);
}

}  // namespace gradsync::detail::mpi
