#pragma once

#include <mpi.h>

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "comm/bootstrap/links.hpp"
#include "comm/bootstrap/mpi/checks.hpp"

namespace gradsync::detail::mpi {

/// Owns the pending MPI sends and the receive of a side channel. It outlives the channel, until `retire` has drained
/// the communicator. One thread may use it at a time.
class Mailbox {
 public:
  explicit Mailbox(MPI_Comm communicator) : communicator_(communicator) {
    int size = 0;
    MPI_Comm_size(communicator, &size);
    sent_.resize(static_cast<std::size_t>(size));
    post_receive();
  }

  /// Cancels the receive. Sends that are still unfinished are left to MPI.
  ~Mailbox() {
    const auto release = [](MPI_Request& request, const std::shared_ptr<const std::string>& buffer) {
      int finished = 0;
      MPI_Test(&request, &finished, MPI_STATUS_IGNORE);
      if (finished != 0 || request == MPI_REQUEST_NULL) return;
      MPI_Request_free(&request);
      keep_forever(buffer);
    };
    if (incoming_ != MPI_REQUEST_NULL) MPI_Cancel(&incoming_);
    release(incoming_, inbox_);
    for (Outgoing& message : outgoing_) release(message.request, message.text);
  }

  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;

  void send(int peer, const std::shared_ptr<const std::string>& text) {
    check(MPI_Isend(text->data(), static_cast<int>(text->size()), MPI_CHAR, peer, saw_failure_ ? kAfterFailure : 0,
                    communicator_, &outgoing_.emplace_back(text).request),
          "MPI_Isend");
    ++sent_[static_cast<std::size_t>(peer)];
  }

  std::vector<Links::Packet> receive() {
    flushed();
    std::vector<Links::Packet> messages;
    // Open MPI may need one MPI_Test to make progress on a message, and a second to report it complete.
    for (int idle_calls = 0; idle_calls < 2;) {
      // Post a new receive if the last one has completed or failed, since both leave a null request.
      if (incoming_ == MPI_REQUEST_NULL) post_receive();
      MPI_Status status{};
      if (!is_complete(incoming_, &status)) {
        ++idle_calls;
        continue;
      }
      ++received_;
      int size_bytes = 0;
      MPI_Get_count(&status, MPI_CHAR, &size_bytes);
      saw_failure_ = saw_failure_ || status.MPI_TAG == kAfterFailure;
      messages.push_back({status.MPI_SOURCE, inbox_->substr(0, static_cast<std::size_t>(size_bytes))});
    }
    return messages;
  }

  /// Whether all sends have finished.
  bool flushed() {
    outgoing_.remove_if([](Outgoing& message) { return is_complete(message.request); });
    return outgoing_.empty();
  }

  /// How many messages have been sent to each rank.
  [[nodiscard]] const std::vector<std::int64_t>& sent() const { return sent_; }
  [[nodiscard]] std::int64_t received() const { return received_; }
  /// Whether a group is known to have failed, here or on a rank that has sent a message since.
  [[nodiscard]] bool saw_failure() const { return saw_failure_; }
  void note_failure() { saw_failure_ = true; }

 private:
  static constexpr int kAfterFailure = 1;

  struct Outgoing {
    std::shared_ptr<const std::string> text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void post_receive() {
    check(
        MPI_Irecv(inbox_->data(), Links::kMostBytes, MPI_CHAR, MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &incoming_),
        "MPI_Irecv");
  }

  MPI_Comm communicator_;
  std::shared_ptr<std::string> inbox_ = std::make_shared<std::string>(Links::kMostBytes, '\0');
  MPI_Request incoming_ = MPI_REQUEST_NULL;
  std::list<Outgoing> outgoing_;
  std::vector<std::int64_t> sent_;
  std::int64_t received_ = 0;
  bool saw_failure_ = false;
};

}  // namespace gradsync::detail::mpi
