#include "comm/bootstrap/mpi/mailbox.hpp"

#include <algorithm>

#include "comm/bootstrap/mpi/checks.hpp"

namespace gradsync::detail::mpi {

Mailbox::Mailbox(MPI_Comm communicator) : communicator_(communicator) {
  int size = 0;
  MPI_Comm_size(communicator, &size);
  sent_.resize(static_cast<std::size_t>(size));
  post_receive();
}

Mailbox::~Mailbox() {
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

void Mailbox::post_receive() {
  check(MPI_Irecv(inbox_->data(), SideChannel::kMostBytes, MPI_CHAR, MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_,
                  &incoming_),
        "MPI_Irecv");
}

void Mailbox::send(int peer, SideChannel::Topic topic, const std::shared_ptr<const std::string>& text) {
  carried_failure_ = carried_failure_ || topic == SideChannel::Topic::failure;
  const auto size_bytes = static_cast<int>(std::min(text->size(), SideChannel::kMostBytes));
  check(MPI_Isend(text->data(), size_bytes, MPI_CHAR, peer, static_cast<int>(topic), communicator_,
                  &outgoing_.emplace_back(text).request),
        "MPI_Isend");
  ++sent_[static_cast<std::size_t>(peer)];
}

std::vector<SideChannel::Message> Mailbox::receive() {
  flushed();
  std::vector<SideChannel::Message> messages;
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
    const auto topic = static_cast<SideChannel::Topic>(status.MPI_TAG);
    carried_failure_ = carried_failure_ || topic == SideChannel::Topic::failure;
    messages.push_back({topic, inbox_->substr(0, static_cast<std::size_t>(size_bytes))});
  }
  return messages;
}

bool Mailbox::flushed() {
  outgoing_.remove_if([](Outgoing& message) { return is_complete(message.request); });
  return outgoing_.empty();
}

}  // namespace gradsync::detail::mpi
