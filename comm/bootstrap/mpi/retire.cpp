#include "comm/bootstrap/mpi/retire.hpp"

#include <list>
#include <mutex>
#include <vector>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/mailbox.hpp"

namespace gradsync::detail::mpi {
namespace {

class RetiredCommunicator {
 public:
  RetiredCommunicator(MPI_Comm communicator, Retirement retirement)
      : communicator_(communicator), retirement_(std::move(retirement)) {}

  [[nodiscard]] bool failed() const {
    return retirement_.failed || (retirement_.mailbox && retirement_.mailbox->saw_failure());
  }
  [[nodiscard]] Clock::duration finalize_timeout() const { return failed() ? kGrace : retirement_.finalize_timeout; }

  /// Makes progress without blocking, and returns true once nothing is left to do.
  bool advance() noexcept {
    try {
      if (!sums_) start_sum();
      const auto& mailbox = retirement_.mailbox;
      if (mailbox) mailbox->receive();
      if (!is_complete(request_)) return false;
      const std::vector<std::int64_t>& sums = *sums_;
      if (mailbox) {
        int rank = 0;
        MPI_Comm_rank(communicator_, &rank);
        if (mailbox->received() < sums[kFirstMailbox + static_cast<std::size_t>(rank)] || !mailbox->flushed())
          return false;
        retirement_.mailbox.reset();
      }
      if (sums[kBalance] == 0 && sums[kUsers] == 0) MPI_Comm_free(&communicator_);
    } catch (const std::exception&) {
      give_up();
    }
    return true;
  }

  /// Stops waiting. MPI cannot cancel the allreduce, so its buffer is never freed.
  void give_up() noexcept {
    if (request_ != MPI_REQUEST_NULL) keep_forever(sums_);
    retirement_.mailbox.reset();
  }

 private:
  // The indices into the allreduced array. It ends with the number of messages sent to each rank's mailbox.
  static constexpr std::size_t kBalance = 0;
  static constexpr std::size_t kUsers = 1;
  static constexpr std::size_t kFirstMailbox = 2;

  void start_sum() {
    sums_ = std::make_shared<std::vector<std::int64_t>>(kFirstMailbox);
    std::vector<std::int64_t>& sums = *sums_;
    sums[kBalance] = retirement_.balance;
    sums[kUsers] = retirement_.in_use ? 1 : 0;
    if (const auto& mailbox = retirement_.mailbox)
      sums.insert(sums.end(), mailbox->sent().begin(), mailbox->sent().end());
    check(MPI_Iallreduce(MPI_IN_PLACE, sums.data(), static_cast<int>(sums.size()), MPI_INT64_T, MPI_SUM, communicator_,
                         &request_),
          "MPI_Iallreduce");
  }

  MPI_Comm communicator_;
  Retirement retirement_;
  /// Null until the sum has started.
  std::shared_ptr<std::vector<std::int64_t>> sums_;
  MPI_Request request_ = MPI_REQUEST_NULL;
};

/// The process-wide list of communicators that are waiting to be freed.
class Retirements {
 public:
  /// The list is never destroyed, because a group with static storage may use it during exit.
  static Retirements& get() {
    static auto* const retirements = new Retirements;
    return *retirements;
  }

  void add(MPI_Comm communicator, Retirement retirement) {
    const std::lock_guard lock(mutex_);
    waiting_.emplace_back(communicator, std::move(retirement));
    waiting_.remove_if([](RetiredCommunicator& retired) { return !retired.failed() && retired.advance(); });
  }

 private:
  // MPI_Finalize deletes the attributes of MPI_COMM_SELF in the reverse of the order in which they were set.
  Retirements() {
    const auto on_delete = [](MPI_Comm, int, void*, void*) {
      if (!is_inherited()) get().finish();
      return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr), "MPI_Comm_create_keyval");
    check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
  }

  void finish() noexcept {
    const std::lock_guard lock(mutex_);
    const auto began = Clock::now();
    for (const Backoff backoff; !waiting_.empty(); backoff.pause()) {
      waiting_.remove_if([&](RetiredCommunicator& retired) {
        if (retired.advance()) return true;
        const bool overdue = Clock::now() - began > retired.finalize_timeout();
        if (overdue) retired.give_up();
        return overdue;
      });
    }
  }

  std::mutex mutex_;
  std::list<RetiredCommunicator> waiting_;
};

}  // namespace

void retire(MPI_Comm communicator, Retirement retirement) noexcept {
  try {
    Retirements::get().add(communicator, std::move(retirement));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): with no memory left, the communicator stays
  }
}

void finish_retirements_at_finalize() { Retirements::get(); }

}  // namespace gradsync::detail::mpi
