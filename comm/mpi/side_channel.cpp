#include "comm/mpi/side_channel.hpp"

#include <algorithm>
#include <list>
#include <mutex>

#include "comm/mpi/before_finalize.hpp"
#include "comm/mpi/checks.hpp"
#include "comm/mpi/retire.hpp"

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests are completed by MPI_Test, or given up on

namespace gradsync::detail::mpi {
namespace {

using namespace std::chrono_literals;

bool is_complete(MPI_Request& request, MPI_Status* status = MPI_STATUS_IGNORE) {
  int finished = 0;
  check(MPI_Test(&request, &finished, status), "MPI_Test");
  return finished != 0;
}

std::unique_ptr<SideChannel> split_channel(MPI_Comm parent, int color, int key, const Wait& wait);

class MpiChannel final : public SideChannel {
 public:
  explicit MpiChannel(MPI_Comm own) : communicator_(own) {
    check(MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    MPI_Comm_rank(own, &rank_);
    MPI_Comm_size(own, &size_);
    expect_message();
  }

  ~MpiChannel() override {
    if (finalizing_.call_now() && !has_sent_) retire(communicator_);
  }
  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;

  void announce(const Message& message) override {
    const auto text = std::make_shared<const std::string>(message.text);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) send(peer, message.topic, text);
    }
  }

  void answer(int asker, const std::string& text) override {
    send(asker, Topic::answer, std::make_shared<const std::string>(text));
  }

  std::vector<Message> receive(std::span<const int> /*awaited*/) override {
    flushed();
    const std::lock_guard lock(mutex_);
    std::vector<Message> messages;
    // Open MPI may need one call to take a message off the wire, and another to say so.
    for (int idle_calls = 0; !closed_ && idle_calls < 2;) {
      MPI_Status status{};
      if (!is_complete(incoming_, &status)) {
        ++idle_calls;
        continue;
      }
      int size_bytes = 0;
      MPI_Get_count(&status, MPI_CHAR, &size_bytes);
      messages.push_back({static_cast<Topic>(status.MPI_TAG), inbox_->substr(0, static_cast<std::size_t>(size_bytes))});
      expect_message();
    }
    return messages;
  }

  bool flushed() override {
    const std::lock_guard lock(mutex_);
    outgoing_.remove_if([](Outgoing& message) { return is_complete(message.request); });
    return outgoing_.empty();
  }

  [[nodiscard]] Clock::duration period() const override { return 20ms; }

  std::unique_ptr<SideChannel> split(int color, int rank, int /*size*/, const Wait& wait) override {
    auto part = split_channel(communicator_, color, rank, wait);
    if (!part && color >= 0) wait.time_out("not every rank has made the call");
    return part;
  }

 private:
  struct Outgoing {
    std::shared_ptr<const std::string> text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void expect_message() {
    check(MPI_Irecv(inbox_->data(), kMostBytes, MPI_CHAR, MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &incoming_),
          "MPI_Irecv");
  }

  void send(int peer, Topic topic, const std::shared_ptr<const std::string>& text) {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    has_sent_ = true;
    const auto size_bytes = static_cast<int>(std::min(text->size(), kMostBytes));
    check(MPI_Isend(text->data(), size_bytes, MPI_CHAR, peer, static_cast<int>(topic), communicator_,
                    &outgoing_.emplace_back(text).request),
          "MPI_Isend");
  }

  void close() noexcept {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    int withdrawn = 0;
    MPI_Cancel(&incoming_);
    MPI_Test(&incoming_, &withdrawn, MPI_STATUS_IGNORE);
    if (withdrawn == 0) outgoing_.push_back({inbox_, incoming_});
    for (Outgoing& message : outgoing_) {
      MPI_Request_free(&message.request);
      keep_forever(message.text);
    }
    outgoing_.clear();
  }

  /// Keeps MPI_Finalize from starting under a call.
  std::mutex mutex_;
  MPI_Comm communicator_;
  int rank_ = 0;
  int size_ = 0;
  bool closed_ = false;
  bool has_sent_ = false;
  std::shared_ptr<std::string> inbox_ = std::make_shared<std::string>(kMostBytes, '\0');
  MPI_Request incoming_ = MPI_REQUEST_NULL;
  std::list<Outgoing> outgoing_;
  BeforeFinalize finalizing_{[this] { close(); }};
};

/// Null for a negative colour, and at the deadline.
std::unique_ptr<SideChannel> split_channel(MPI_Comm parent, int color, int key, const Wait& wait) {
  const auto own = std::make_shared<MPI_Comm>(MPI_COMM_NULL);
  const bool in_time = run_until(wait.deadline(), [=] {
    check(MPI_Comm_split(parent, color < 0 ? MPI_UNDEFINED : color, key, own.get()), "MPI_Comm_split");
  });
  return in_time && color >= 0 ? std::make_unique<MpiChannel>(*own) : nullptr;
}

}  // namespace

std::unique_ptr<SideChannel> make_side_channel(MPI_Comm parent, const Wait& wait) {
  auto channel = split_channel(parent, 0, 0, wait);
  if (!channel) time_out_with_roll_call(parent, wait);
  return channel;
}

void time_out_with_roll_call(MPI_Comm communicator, const Wait& wait) {
  constexpr int kTag = 32'749;
  const Place place = place_in(communicator, "start-up");
  std::vector<MPI_Request> replies(static_cast<std::size_t>(place.size));
  for (int peer = 0; MPI_Request & reply : replies) {
    MPI_Request sent = MPI_REQUEST_NULL;
    check(MPI_Irecv(nullptr, 0, MPI_BYTE, peer, kTag, communicator, &reply), "MPI_Irecv");
    check(MPI_Isend(nullptr, 0, MPI_BYTE, peer++, kTag, communicator, &sent), "MPI_Isend");
    MPI_Request_free(&sent);
  }
  std::ignore = poll_until(Clock::now() + 1500ms, [&] {
    return std::ranges::all_of(replies, [](MPI_Request& reply) { return is_complete(reply); });
  });
  std::vector<int> absent;
  for (int peer = 0; peer < place.size; ++peer) {
    MPI_Request& reply = replies[static_cast<std::size_t>(peer)];
    if (is_complete(reply)) continue;
    MPI_Cancel(&reply);
    MPI_Request_free(&reply);
    absent.push_back(peer);
  }
  if (absent.empty()) wait.time_out("every rank has made the call, but MPI has not connected them");
  wait.time_out_waiting_for(std::move(absent));
}

}  // namespace gradsync::detail::mpi

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
