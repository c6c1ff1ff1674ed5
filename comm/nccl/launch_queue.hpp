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
    /// Whether NVLS or the symmetric kernels might do the sums.
    bool avoid_avg = false;
    bool compares_collectives = false;
    bool one_host = false;
    /// Whether nothing but a token would tell a rank that a peer has aborted.
    bool lacks_side_channel = false;
  };

  LaunchQueue(Context context, std::shared_ptr<Communicator> communicator, const Tuning& tuning);
  /// Collective. Shuts the communicator down.
  ~LaunchQueue();

  [[nodiscard]] Communicator& communicator() const { return *communicator_; }
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }
  [[nodiscard]] Launcher& launcher() const { return *launcher_; }
  Agreement agreement;

  /// `graphs` must be given if the operation is captured. `from_user` says that no token will cover the operation.
  Ticket launch(const Operation& operation, const Signature& signature, bool from_user, Graphs* graphs, int comm_id,
                const Label& label);
  [[nodiscard]] std::shared_ptr<Graphs> make_graphs() const;

  // Any thread may call these at any time. The first three throw the group's error unless the operation is known to
  // have succeeded, or still may.

  void make_stream_wait(Stream stream, Ticket ticket);
  bool done(Ticket ticket);
  void synchronize(Ticket ticket);
  void quiesce() noexcept { watchdog_.quiesce(); }
  /// NCCL would wait for ever for a graph to go, so the communicator is then never released.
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
  /// Of the operations that a stream may be asked to wait for, oldest first. Nodes are reused, with their events.
  std::list<End> ends_;
  Watchdog watchdog_;
};

}  // namespace gradsync::detail::nccl
