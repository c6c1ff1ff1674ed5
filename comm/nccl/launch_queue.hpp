#pragma once

#include <array>
#include <list>
#include <memory>
#include <mutex>

#include "comm/nccl/event_timer.hpp"
#include "comm/nccl/graphs.hpp"
#include "comm/nccl/watchdog.hpp"

namespace gradsync::detail::nccl {

/// What a group and its Reducers share: one communicator, one stream, and so one order of operations. A second
/// communicator would take hundreds of MiB of each GPU, and could deadlock with the first.
///
/// Use it on its device. The caller holds the `Order`'s mutex, except where a method says otherwise.
class LaunchQueue {
 public:
  /// What the ranks agree on at start-up.
  struct Agreement {
    /// Whether to avoid `ncclAvg`, because NVLS or the symmetric kernels might do the sums.
    bool avoid_avg = false;
    bool compares_collectives = false;
    bool one_host = false;
    /// Whether some rank has no side channel, so that only a token can tell it that a peer has aborted.
    bool lacks_side_channel = false;
  };

  LaunchQueue(Context context, std::shared_ptr<Communicator> communicator, const Tuning& tuning);
  /// Collective. Shuts the communicator down.
  ~LaunchQueue();

  [[nodiscard]] Communicator& communicator() const { return *communicator_; }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  [[nodiscard]] Launcher& launcher() const { return *launcher_; }
  Agreement agreement;

  /// `graphs` is needed if the operation is captured. `from_user` says that it is not covered by a step's token.
  Ticket launch(const Operation& operation, const Signature& signature, bool from_user, Graphs* graphs, int comm_id,
                const Label& label);
  [[nodiscard]] std::shared_ptr<Graphs> make_graphs() const;

  // Any thread may call these without the mutex. The first three throw the group's error if the operation has failed.

  void make_stream_wait(Stream stream, Ticket ticket);
  bool done(Ticket ticket);
  void synchronize(Ticket ticket);
  void quiesce() noexcept { watchdog_.quiesce(); }
  /// Keeps the communicator from ever being destroyed, because NCCL would wait for ever for the live CUDA graph to go.
  void note_live_graph() { in_live_graph_ = true; }

 private:
  struct End {
    Ticket ticket = 0;
    cuda::Event event{};
  };

  [[nodiscard]] kernels::Signals& signals() const { return *static_cast<kernels::Signals*>(signals_.get()); }
  Ticket launch_now(const Operation& operation, Kind kind, const Launcher::Options& options, const Label& label);
  void record_end(Ticket ticket);
  void shut_down() const noexcept;

  Context context_;
  Tuning tuning_;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<void> signals_;
  std::shared_ptr<Launcher> launcher_;
  EventTimer timer_{context_};
  /// A hash of the collectives since the last token, outside graphs and inside them.
  std::array<std::uint64_t, 2> histories_{};
  std::atomic<bool> in_live_graph_ = false;

  std::mutex ends_mutex_;
  /// An end event for each operation that a stream may wait for, oldest first. Nodes and their events are reused.
  std::list<End> ends_;
  Watchdog watchdog_;
};

}  // namespace gradsync::detail::nccl
