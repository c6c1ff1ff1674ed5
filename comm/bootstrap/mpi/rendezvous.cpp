#include "comm/bootstrap/mpi/rendezvous.hpp"

#include <algorithm>
#include <memory>

#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/bootstrap/mpi/roll_call.hpp"

namespace gradsync::detail::mpi {
namespace {

/// What start-up keeps with a communicator from one attempt to the next.
struct StartUpState {
  struct Round {
    RendezvousPayload payload;
    /// The rank did not start the round before in the same call.
    bool just_came;
  };

  RollCall roll_call;
  std::shared_ptr<Round> round = std::make_shared<Round>();
  MPI_Request request = MPI_REQUEST_NULL;
  /// It expires when the thread that was left in a blocking collective gets out.
  std::weak_ptr<void> left_behind{};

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
  // A start-up in which all ranks come at once does not even look at the caller's messages.
  const auto listen_from = Clock::now() + std::chrono::milliseconds(100);
  const auto await = [&](auto ready) {
    return poll_until(deadline, [&] {
      if (state.roll_call.begun() || Clock::now() >= listen_from) state.roll_call.listen();
      return ready();
    });
  };
  if (!await([&] { return state.left_behind.expired(); }))
    wait.time_out("an earlier start-up on this communicator is still inside MPI");

  bool just_came = true;
  do {
    if (state.request == MPI_REQUEST_NULL) {
      *state.round = {payload, std::exchange(just_came, false)};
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
  } while (state.round->just_came);

  if (state.roll_call.begun()) {
    state.roll_call.listen();
    state.roll_call = RollCall(communicator);
  }
  return state.round->payload;
}

bool run_collective(MPI_Comm communicator, const Wait& wait, std::function<void()> call) {
  auto inside = std::make_shared<bool>();
  const std::weak_ptr<void> observer = inside;
  const bool in_time = wait.run([call = std::move(call), inside = std::move(inside)]() mutable {
    const auto until_return = std::move(inside);
    call();
  });
  if (!in_time) StartUpState::of(communicator).left_behind = observer;
  return in_time;
}

void time_out_with_roll_call(MPI_Comm communicator, const Wait& wait) {
  std::vector<int> silent = StartUpState::of(communicator).roll_call.find_silent();
  if (silent.size() == 1) wait.time_out_waiting_for(std::move(silent));
  wait.time_out("MPI has not connected the ranks");
}

}  // namespace gradsync::detail::mpi
