#include "comm/host/transport.hpp"

#include <array>
#include <functional>
#include <map>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/rendezvous.hpp"
#include "comm/bootstrap/mpi/retire.hpp"

namespace gradsync::detail::mpi {

std::unique_ptr<Transport> Transport::split(MPI_Comm parent, int color, int key, const std::string& host_id,
                                            const Wait& wait) {
  const auto patience = std::max<Clock::duration>(wait.deadline() - Clock::now(), kGrace);
  const auto result = std::make_shared<std::unique_ptr<Transport>>();
  const bool in_time = run_collective(parent, wait, [=] {
    std::unique_ptr<Transport> made(new Transport);
    check(MPI_Comm_split(parent, color < 0 ? MPI_UNDEFINED : color, key, &made->communicator_), "MPI_Comm_split");
    if (color < 0) return;
    check(MPI_Comm_set_errhandler(made->communicator_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    MPI_Comm_rank(made->communicator_, &made->rank_);
    MPI_Comm_size(made->communicator_, &made->size_);
    const int* largest_tag = nullptr;
    int found = 0;
    check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest_tag), &found), "MPI_Comm_get_attr");
    made->tags_ = static_cast<std::uint64_t>(*largest_tag);
    made->find_hosts(host_id);
    *result = std::move(made);
  });
  if (!in_time) wait.time_out("not every rank of the communicator has made the call");
  if (Transport* made = result->get()) {
    made->ending_.emplace([made, patience] {
      retire(made->communicator_, {.patience = patience,
                                   .balance = made->balance_,
                                   .in_use = made->abandoned_ || !made->released_,
                                   .failed = made->abandoned_});
    });
  }
  return std::move(*result);
}

Transport::~Transport() {
  // Start-up has failed in the middle of an exchange.
  if (!requests_.empty()) abandon();
  released_ = true;
}

void Transport::separate_hosts() {
  hosts_ = {.members = {}, .host = static_cast<std::size_t>(rank_)};
  for (int rank = 0; rank < size_; ++rank) hosts_.members.push_back({rank});
}

void Transport::find_hosts(const std::string& host_id) {
  MPI_Comm node = MPI_COMM_NULL;
  check(MPI_Comm_split_type(communicator_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &node), "MPI_Comm_split_type");
  int first_on_node = rank_;
  check(MPI_Bcast(&first_on_node, 1, MPI_INT, 0, node), "MPI_Bcast");
  MPI_Comm_free(&node);

  using Identity = std::array<std::uint64_t, 2>;
  const Identity own{static_cast<std::uint64_t>(first_on_node), std::hash<std::string>()(host_id)};
  std::vector<Identity> all(static_cast<std::size_t>(size_));
  check(MPI_Allgather(own.data(), 2, MPI_UINT64_T, all.data(), 2, MPI_UINT64_T, communicator_), "MPI_Allgather");

  std::map<Identity, std::size_t> known;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t host = known.try_emplace(all[static_cast<std::size_t>(rank)], known.size()).first->second;
    hosts_.members.resize(known.size());
    if (rank == rank_) {
      hosts_.host = host;
      hosts_.member = hosts_.members[host].size();
    }
    hosts_.members[host].push_back(rank);
  }
}

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): the requests are completed in `complete`
void Transport::send(const void* data, std::size_t size_bytes, int peer) {
  const Message& message = messages_.emplace_back(peer, static_cast<int>(size_bytes), false);
  check(MPI_Isend(data, message.size_bytes, MPI_BYTE, peer, tag(), communicator_,
                  &requests_.emplace_back(MPI_REQUEST_NULL)),
        "MPI_Isend");
  ++balance_;
}

void Transport::recv(void* data, std::size_t size_bytes, int peer) {
  const Message& message = messages_.emplace_back(peer, static_cast<int>(size_bytes), true);
  check(MPI_Irecv(data, message.size_bytes, MPI_BYTE, peer, tag(), communicator_,
                  &requests_.emplace_back(MPI_REQUEST_NULL)),
        "MPI_Irecv");
  --balance_;
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

void Transport::complete(const Wait& wait) {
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

void Transport::check_statuses(int outcome, const Wait& wait) const {
  if (outcome != MPI_ERR_IN_STATUS) check(outcome, "MPI_Testall");
  for (std::size_t i = 0; i < messages_.size(); ++i) {
    const Message& message = messages_[i];
    const int error = outcome == MPI_SUCCESS ? MPI_SUCCESS : statuses_[i].MPI_ERROR;
    if (error == MPI_ERR_PENDING) continue;
    int received = message.size_bytes;
    if (message.incoming && error == MPI_SUCCESS) MPI_Get_count(&statuses_[i], MPI_BYTE, &received);
    if (error == MPI_ERR_TRUNCATE || received != message.size_bytes) {
      wait.fail_with_inquiry(fmt::format("rank {} and rank {} passed different counts or types",
                                         std::min(rank_, message.peer), std::max(rank_, message.peer)),
                             {std::min(rank_, message.peer), std::max(rank_, message.peer)});
    }
    check(error, "an MPI message");
  }
  check(outcome, "MPI_Testall");
}

std::vector<int> Transport::unfinished_peers() {
  std::vector<int> peers;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    int finished = 0;
    MPI_Request_get_status(requests_[i], &finished, MPI_STATUS_IGNORE);
    if (finished == 0) peers.push_back(messages_[i].peer);
  }
  return peers;
}

std::uint64_t Transport::agree_on_max(std::uint64_t value, const Wait& wait) {
  // Each round doubles how many ranks' values a rank has heard of. Hearing of one twice does no harm to a maximum.
  own_value_ = value;
  for (int distance = 1; distance < size_; distance *= 2) {
    recv(&other_value_, sizeof(value), (rank_ + size_ - distance) % size_);
    send(&own_value_, sizeof(value), (rank_ + distance) % size_);
    complete(wait);
    own_value_ = std::max(own_value_, other_value_);
  }
  return own_value_;
}

std::uint64_t Transport::broadcast_on_host(std::uint64_t value, const Wait& wait) {
  const std::vector<int>& here = hosts_.here();
  own_value_ = value;
  if (hosts_.member == 0) {
    for (const int peer : std::span(here).subspan(1)) send(&own_value_, sizeof(value), peer);
  } else {
    recv(&own_value_, sizeof(value), here[0]);
  }
  complete(wait);
  return own_value_;
}

bool Transport::abandon() noexcept {
  abandoned_ = true;
  bool all_withdrawn = true;
  for (std::size_t i = 0; i < requests_.size() && is_running(); ++i) {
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

}  // namespace gradsync::detail::mpi
