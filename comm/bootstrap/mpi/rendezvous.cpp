#include "comm/bootstrap/mpi/rendezvous.hpp"

#include <algorithm>
#include <memory>
#include <thread>
#include <vector>

#include "comm/bootstrap/mpi/checks.hpp"

namespace gradsync::detail::mpi {
namespace {

/// Finds the missing ranks when start-up has timed out. A rank that times out sends an empty message to all ranks, and
/// each rank that is in the rendezvous replies. It uses the caller's communicator, since the group has none yet.
class RollCall {
 public:
  explicit RollCall(MPI_Comm communicator) : communicator_(communicator) {
    int size = 0;
    MPI_Comm_size(communicator, &size);
    MPI_Comm_rank(communicator, &rank_);
    present_.resize(static_cast<std::size_t>(size));
    pinged_.resize(present_.size());
    present_[static_cast<std::size_t>(rank_)] = true;
  }

  /// Receives and answers the messages that have arrived.
  void listen() {
    while (true) {
      int found = 0;
      int size_bytes = 0;
      MPI_Status status{};
      check(MPI_Iprobe(MPI_ANY_SOURCE, kTag, communicator_, &found, &status), "MPI_Iprobe");
      if (found != 0) MPI_Get_count(&status, MPI_BYTE, &size_bytes);
      // A message that is not empty belongs to the application, so leave it queued.
      if (found == 0 || size_bytes != 0) return;
      check(MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, kTag, communicator_, MPI_STATUS_IGNORE), "MPI_Recv");
      const auto peer = static_cast<std::size_t>(status.MPI_SOURCE);
      present_[peer] = true;
      if (!pinged_[peer]) ping(status.MPI_SOURCE);
    }
  }

  /// Asks all ranks, waits 1.5 s at most, and returns the ranks that have never sent this one a message.
  std::vector<int> find_silent() {
    for (int peer = 0; peer < std::ssize(present_); ++peer) {
      if (peer != rank_) ping(peer);
    }
    // Count sleeps and not elapsed time, so that a rank that is starved of CPU time does not blame the others.
    constexpr int kPauses = 150;
    for (int pauses = 0; pauses < kPauses && !std::ranges::all_of(present_, std::identity()); ++pauses) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      listen();
    }
    std::vector<int> silent;
    for (int peer = 0; peer < std::ssize(present_); ++peer) {
      if (!present_[static_cast<std::size_t>(peer)]) silent.push_back(peer);
    }
    return silent;
  }

  /// Whether this rank has sent any message.
  [[nodiscard]] bool begun() const { return begun_; }

 private:
  static constexpr int kTag = 32'749;

  void ping(int peer) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Isend(nullptr, 0, MPI_BYTE, peer, kTag, communicator_, &request), "MPI_Isend");
    if (!is_complete(request)) MPI_Request_free(&request);
    pinged_[static_cast<std::size_t>(peer)] = true;
    begun_ = true;
  }

  MPI_Comm communicator_;
  int rank_ = 0;
  std::vector<bool> present_;
  std::vector<bool> pinged_;
  bool begun_ = false;
};

/// The state that survives from one attempt at start-up to the next, stored as an attribute of the communicator.
struct StartUpState {
  struct Round {
    RendezvousPayload payload;
    /// True if this is the first round that the rank has started in the current call.
    bool just_arrived;
  };

  RollCall roll_call;
  std::shared_ptr<Round> round = std::make_shared<Round>();
  MPI_Request request = MPI_REQUEST_NULL;
  /// This expires when a thread that was abandoned in a blocking collective returns from it.
  std::weak_ptr<void> abandoned_call{};

  static StartUpState& of(MPI_Comm communicator) {
    static const int key = [] {
      const auto on_delete = [](MPI_Comm, int, void* value, void*) {
        const std::unique_ptr<StartUpState> state(static_cast<StartUpState*>(value));
        if (state->request != MPI_REQUEST_NULL) keep_forever(state->round);
        return MPI_SUCCESS;
      };
      int made = MPI_KEYVAL_INVALID;
      check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &made, nullptr), "MPI_Comm_create_keyval");
      return made;
    }();
    StartUpState* known = nullptr;
    int found = 0;
    check(MPI_Comm_get_attr(communicator, key, static_cast<void*>(&known), &found), "MPI_Comm_get_attr");
    if (found != 0) return *known;
    auto state = std::make_unique<StartUpState>(RollCall(communicator));
    check(MPI_Comm_set_attr(communicator, key, state.get()), "MPI_Comm_set_attr");
    return *state.release();
  }
};

}  // namespace

RendezvousPayload rendezvous(MPI_Comm communicator, const Wait& wait, const RendezvousPayload& payload) {
  StartUpState& state = StartUpState::of(communicator);
  auto deadline = wait.deadline();
  // Wait before probing for roll calls, so that a prompt start-up never probes the application's messages.
  const auto listen_from = Clock::now() + std::chrono::milliseconds(100);
  const auto await = [&](auto ready) {
    return poll_until(deadline, [&] {
      if (state.roll_call.begun() || Clock::now() >= listen_from) state.roll_call.listen();
      return ready();
    });
  };
  if (!await([&] { return state.abandoned_call.expired(); }))
    wait.time_out("an earlier start-up on this communicator is still inside MPI");

  bool just_arrived = true;
  do {
    if (state.request == MPI_REQUEST_NULL) {
      *state.round = {payload, std::exchange(just_arrived, false)};
      check(MPI_Iallreduce(MPI_IN_PLACE, state.round.get(), sizeof(StartUpState::Round), MPI_BYTE, MPI_BOR,
                           communicator, &state.request),
            "MPI_Iallreduce");
    }
    if (!await([&] { return is_complete(state.request); })) {
      std::vector<int> silent = state.roll_call.find_silent();
      if (!silent.empty()) wait.time_out_waiting_for(std::move(silent));
      wait.time_out("every rank has made the call, but not at the same time");
    }
    // If the last rank came just before the deadline, the next round gets the time to finish.
    deadline = std::max(deadline, Clock::now() + std::chrono::seconds(1));
  } while (state.round->just_arrived);

  if (state.roll_call.begun()) {
    state.roll_call.listen();
    state.roll_call = RollCall(communicator);
  }
  if (communicator == MPI_COMM_WORLD) ranks_may_be_lost() = false;
  return state.round->payload;
}

bool run_collective(MPI_Comm communicator, const Wait& wait, std::function<void()> call) {
  auto inside = std::make_shared<bool>();
  const std::weak_ptr<void> observer = inside;
  const bool in_time = wait.run([call = std::move(call), inside = std::move(inside)]() mutable {
    const auto until_return = std::move(inside);
    call();
  });
  if (!in_time) StartUpState::of(communicator).abandoned_call = observer;
  return in_time;
}

void time_out_with_roll_call(MPI_Comm communicator, const Wait& wait) {
  std::vector<int> silent = StartUpState::of(communicator).roll_call.find_silent();
  if (silent.size() == 1) wait.time_out_waiting_for(std::move(silent));
  wait.time_out("MPI has not connected the ranks");
}

}  // namespace gradsync::detail::mpi
