#pragma once

#include <mpi.h>

#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "comm/health/side_channel.hpp"

namespace gradsync::detail::mpi {

/// Owns the pending MPI sends and the receive of a side channel. It outlives the channel, until `retire` has drained
/// the communicator. One thread may use it at a time.
class Mailbox {
 public:
  explicit Mailbox(MPI_Comm communicator);
  /// Cancels the receive. Sends that are still unfinished are left to MPI.
  ~Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  void send(int peer, SideChannel::Topic topic, const std::shared_ptr<const std::string>& text);
  std::vector<SideChannel::Message> receive();
  /// Whether all sends have finished.
  bool flushed();

  /// How many messages have been sent to each rank.
  [[nodiscard]] const std::vector<std::int64_t>& sent() const { return sent_; }
  [[nodiscard]] std::int64_t received() const { return received_; }
  /// Whether the report of a failure has gone out or come in.
  [[nodiscard]] bool carried_failure() const { return carried_failure_; }

 private:
  struct Outgoing {
    std::shared_ptr<const std::string> text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void post_receive();

  MPI_Comm communicator_;
  std::shared_ptr<std::string> inbox_ = std::make_shared<std::string>(SideChannel::kMostBytes, '\0');
  MPI_Request incoming_ = MPI_REQUEST_NULL;
  std::list<Outgoing> outgoing_;
  std::vector<std::int64_t> sent_;
  std::int64_t received_ = 0;
  bool carried_failure_ = false;
};

}  // namespace gradsync::detail::mpi
