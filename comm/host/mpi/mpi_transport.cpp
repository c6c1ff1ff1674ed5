#include "comm/host/mpi/mpi_transport.hpp"

#include "comm/base/hash.hpp"
#include "comm/bootstrap/mpi/before_finalize.hpp"
#include "comm/bootstrap/mpi/rendezvous.hpp"

namespace gradsync::detail::host {
namespace {

using mpi::check;

/// Uses only MPI_Isend and MPI_Irecv, on a communicator of its own. MPI's blocking collectives cannot time out. Its
/// non-blocking ones cannot be cancelled, report errors to MPI_COMM_WORLD's fatal handler, and copy the data.
class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm communicator, int rank, std::span<const std::uint64_t> host_ids, std::string host_id,
               Clock::duration patience)
      : Transport(rank, host_ids), communicator_(communicator), host_id_(std::move(host_id)), timeout_(patience) {
    const int* largest_tag = nullptr;
    int found = 0;
    check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found), "MPI_Comm_get_attr");
    tags_ = static_cast<std::uint64_t>(*largest_tag);
  }

  ~MpiTransport() override {
    // Requests are left only if start-up has failed in the middle of an exchange.
    if (!requests_.empty()) abandon();
    released_ = true;
  }

  [[nodiscard]] Names names() const override { return {"mpi", "MPI"}; }
  void require_running(const char* call) const override {
    if (!mpi::is_running()) reject("{}: MPI_Finalize has been called", call);
  }
  void send(const void* data, std::size_t size_bytes, int peer) override {
    const Message& message = messages_.emplace_back(peer, static_cast<int>(size_bytes), false);
    check(MPI_Isend(data, message.size_bytes, MPI_BYTE, peer, mpi_tag(), communicator_,
                    &requests_.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Isend");
    ++balance_;
  }

  void recv(void* data, std::size_t size_bytes, int peer) override {
    const Message& message = messages_.emplace_back(peer, static_cast<int>(size_bytes), true);
    check(MPI_Irecv(data, message.size_bytes, MPI_BYTE, peer, mpi_tag(), communicator_,
                    &requests_.emplace_back(MPI_REQUEST_NULL)),
          "MPI_Irecv");
    --balance_;
  }

  void complete(const Wait& wait) override {
    statuses_.resize(requests_.size());
    int outcome = MPI_SUCCESS;
    const bool in_time = wait.until([&] {
      int finished = 0;
      outcome = MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &finished, statuses_.data());
      return finished != 0 || outcome != MPI_SUCCESS;
    });
    if (!in_time) wait.time_out_waiting_for(unfinished_peers());
    check_statuses(outcome, wait);
    messages_.clear();
    requests_.clear();
  }

  bool abandon() noexcept override {
    abandoned_ = true;
    bool all_withdrawn = true;
    for (std::size_t i = 0; i < requests_.size() && mpi::is_running(); ++i) {
      MPI_Request& request = requests_[i];
      if (request == MPI_REQUEST_NULL) continue;
      int finished = 0;
      if (messages_[i].incoming) MPI_Cancel(&request);
      MPI_Test(&request, &finished, MPI_STATUS_IGNORE);
      if (finished == 0) MPI_Request_free(&request);
      all_withdrawn = all_withdrawn && finished != 0;
    }
    messages_.clear();
    requests_.clear();
    return all_withdrawn;
  }

  std::unique_ptr<Transport> split(int color, int key, const Wait& wait) override {
    return make_mpi_transport(communicator_, color, key, host_id_, wait);
  }

 private:
  struct Message {
    int peer;
    int size_bytes;
    bool incoming;
  };

  [[nodiscard]] int mpi_tag() const { return static_cast<int>(tag() % tags_); }
  void check_statuses(int outcome, const Wait& wait) const {
    if (outcome != MPI_ERR_IN_STATUS) check(outcome, "MPI_Testall");
    for (std::size_t i = 0; i < messages_.size(); ++i) {
      const Message& message = messages_[i];
      const int error = outcome == MPI_SUCCESS ? MPI_SUCCESS : statuses_[i].MPI_ERROR;
      if (error == MPI_ERR_PENDING) continue;
      int received = message.size_bytes;
      if (message.incoming && error == MPI_SUCCESS) MPI_Get_count(&statuses_[i], MPI_BYTE, &received);
      if (error == MPI_ERR_TRUNCATE || received != message.size_bytes) {
        wait.fail_with_inquiry(fmt::format("rank {} and rank {} passed different counts or types",
                                           std::min(rank(), message.peer), std::max(rank(), message.peer)),
                               {std::min(rank(), message.peer), std::max(rank(), message.peer)});
      }
      check(error, "an MPI message");
    }
    check(outcome, "MPI_Testall");
  }

  std::vector<int> unfinished_peers() {
    std::vector<int> peers;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      int finished = 0;
      MPI_Request_get_status(requests_[i], &finished, MPI_STATUS_IGNORE);
      if (finished == 0) peers.push_back(messages_[i].peer);
    }
    return peers;
  }

  MPI_Comm communicator_;
  std::string host_id_;
  Clock::duration timeout_;
  std::uint64_t tags_ = 0;
  bool abandoned_ = false;
  bool released_ = false;
  /// Messages sent minus messages received. Its sum over the ranks is 0 when no message is in flight.
  std::int64_t balance_ = 0;
  std::vector<Message> messages_;
  std::vector<MPI_Request> requests_;
  std::vector<MPI_Status> statuses_;
  mpi::BeforeFinalize retirement_{[this] {
    mpi::retire(
        communicator_,
        {.finalize_timeout = timeout_, .balance = balance_, .in_use = abandoned_ || !released_, .failed = abandoned_});
  }};
};

/// Collective and blocking. Returns a number for each rank's host.
std::vector<std::uint64_t> gather_host_ids(MPI_Comm communicator, int rank, const std::string& host_id) {
  MPI_Comm node = MPI_COMM_NULL;
  check(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &node), "MPI_Comm_split_type");
  int first_on_node = rank;
  check(MPI_Bcast(&first_on_node, 1, MPI_INT, 0, node), "MPI_Bcast");
  MPI_Comm_free(&node);

  int size = 0;
  MPI_Comm_size(communicator, &size);
  const std::uint64_t own = mix(hash_text(host_id), first_on_node);
  std::vector<std::uint64_t> all(static_cast<std::size_t>(size));
  check(MPI_Allgather(&own, 1, MPI_UINT64_T, all.data(), 1, MPI_UINT64_T, communicator), "MPI_Allgather");
  return all;
}

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(MPI_Comm parent, int color, int key, const std::string& host_id,
                                              const Wait& wait) {
  struct Split {
    MPI_Comm communicator = MPI_COMM_NULL;
    int rank = 0;
    std::vector<std::uint64_t> host_ids{};
  };
  const auto patience = std::max<Clock::duration>(wait.deadline() - Clock::now(), kGrace);
  const auto made = std::make_shared<Split>();
  const bool in_time = mpi::run_collective(parent, wait, [=] {
    check(MPI_Comm_split(parent, color < 0 ? MPI_UNDEFINED : color, key, &made->communicator), "MPI_Comm_split");
    if (color < 0) return;
    check(MPI_Comm_set_errhandler(made->communicator, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    MPI_Comm_rank(made->communicator, &made->rank);
    made->host_ids = gather_host_ids(made->communicator, made->rank, host_id);
  });
  if (!in_time) wait.time_out("not every rank of the communicator has made the call");
  if (color < 0) return nullptr;
  return std::make_unique<MpiTransport>(made->communicator, made->rank, made->host_ids, host_id, patience);
}

}  // namespace gradsync::detail::host
