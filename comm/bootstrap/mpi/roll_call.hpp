#pragma once

#include <mpi.h>

#include <vector>

namespace gradsync::detail::mpi {

/// Finds out who is missing when start-up has timed out. The ranks have no communicator of their own yet, so it sends
/// empty messages on the caller's. A rank sends one to all when it times out, and one in answer to another's.
class RollCall {
 public:
  static constexpr int kTag = 32'749;

  explicit RollCall(MPI_Comm communicator);

  /// Receives and answers the messages that have arrived.
  void listen();
  /// Asks all ranks, waits a moment, and returns those that have never been heard from.
  std::vector<int> find_silent();
  /// Whether this rank has sent any message.
  [[nodiscard]] bool begun() const { return begun_; }

 private:
  void tell(int peer);

  MPI_Comm communicator_;
  int rank_ = 0;
  std::vector<bool> heard_;
  std::vector<bool> told_;
  bool begun_ = false;
};

}  // namespace gradsync::detail::mpi
