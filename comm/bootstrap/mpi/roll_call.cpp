#include "comm/bootstrap/mpi/roll_call.hpp"

#include <algorithm>
#include <functional>
#include <thread>

#include "comm/bootstrap/mpi/checks.hpp"

namespace gradsync::detail::mpi {

RollCall::RollCall(MPI_Comm communicator) : communicator_(communicator) {
  int size = 0;
  MPI_Comm_size(communicator, &size);
  MPI_Comm_rank(communicator, &rank_);
  heard_.resize(static_cast<std::size_t>(size));
  told_.resize(heard_.size());
  heard_[static_cast<std::size_t>(rank_)] = true;
}

void RollCall::tell(int peer) {
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Isend(nullptr, 0, MPI_BYTE, peer, kTag, communicator_, &request), "MPI_Isend");
  if (!is_complete(request)) MPI_Request_free(&request);
  told_[static_cast<std::size_t>(peer)] = true;
  begun_ = true;
}

void RollCall::listen() {
  while (true) {
    int found = 0;
    int size_bytes = 0;
    MPI_Status status{};
    check(MPI_Iprobe(MPI_ANY_SOURCE, kTag, communicator_, &found, &status), "MPI_Iprobe");
    if (found != 0) MPI_Get_count(&status, MPI_BYTE, &size_bytes);
    // A message with contents is the caller's.
    if (found == 0 || size_bytes != 0) return;
    check(MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, kTag, communicator_, MPI_STATUS_IGNORE), "MPI_Recv");
    const auto peer = static_cast<std::size_t>(status.MPI_SOURCE);
    heard_[peer] = true;
    if (!told_[peer]) tell(status.MPI_SOURCE);
  }
}

std::vector<int> RollCall::find_silent() {
  for (int peer = 0; peer < std::ssize(heard_); ++peer) {
    if (peer != rank_) tell(peer);
  }
  // Counted in pauses and not by the clock, so that a rank that is itself starved of time blames nobody for that.
  constexpr int kPauses = 150;
  for (int pauses = 0; pauses < kPauses && !std::ranges::all_of(heard_, std::identity()); ++pauses) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    listen();
  }
  std::vector<int> silent;
  for (int peer = 0; peer < std::ssize(heard_); ++peer) {
    if (!heard_[static_cast<std::size_t>(peer)]) silent.push_back(peer);
  }
  return silent;
}

}  // namespace gradsync::detail::mpi
