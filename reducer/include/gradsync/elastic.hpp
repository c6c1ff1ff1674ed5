// A job that goes on after it has lost a rank.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <gradsync/config.hpp>
#include <gradsync/init.hpp>
#include <gradsync/reducer.hpp>

namespace gradsync {

namespace detail {
class ElasticCore;
}  // namespace detail

/// Says what a job does about a rank that it has lost.
enum class Recovery : std::uint8_t {
  /// It waits for a restarted process or a spare to take the lost rank's number.
  replace,
  /// It goes on at once with fewer ranks, and admits newcomers between steps until it is whole again.
  shrink,
};

/// The options of an `ElasticJob`. All except `init` must be the same in all processes.
struct ElasticOptions {
  /// The device, the timeout and the diagnostics of each group. The store, which is the launcher's by default, needs
  /// `set_if_absent` and must outlive every rank. `size` is that of the whole job, and `rank` only a preference.
  InitOptions init{};
  Recovery recovery = Recovery::replace;  ///< Says what happens when a rank is lost.
  int min_size = 1;                       ///< With `shrink`, the job stops if fewer ranks are left.
  /// How long the ranks wait for the processes that the job lacks, at its start and with `replace`.
  std::chrono::milliseconds replacement_timeout = std::chrono::minutes(10);
  /// The number of the first step, for a job that resumes from a checkpoint.
  std::int64_t first_step = 0;
  /// The number of its first batch. The default, `first_step` times the world size, is right unless the job has shrunk.
  std::optional<std::int64_t> first_batch{};
};

/// State that is not at a fixed address, such as a scheduler's. It is copied only when a rank needs it.
struct StateCallbacks {
  std::function<std::string()> save{};             ///< Returns the state as bytes.
  std::function<void(const std::string&)> load{};  ///< Replaces the state by what `save` returned on another rank.
  /// Describes what must be the same in all processes, such as a model's shapes. The job rejects one that differs.
  std::string signature{};
};

/// The step that this rank is to play. A step that was lost comes again, perhaps with another rank or world size.
struct Turn {
  std::int64_t step = 0;
  int rank = 0;
  int size = 1;
  /// This rank's batch, if each takes one in a step. Over the steps that count, each number occurs exactly once.
  std::int64_t batch = 0;
  /// Changes whenever `ElasticJob::group` does.
  std::int64_t epoch = 0;
};

/// The step that follows a state, and its first batch.
struct ElasticProgress {
  std::int64_t step = 0;
  std::int64_t batch = 0;
};

/// Runs a training loop that survives the loss of any rank. One thread may use it at a time.
///
/// Make the job, make its Reducers on `group()`, register them and the state, and call `run`. A step has two parts. The
/// first computes and reduces the gradients, and may be repeated, so it must not change the state. The second updates
/// the state, and must issue no collective. Every process does all this, whether it is a rank from the start, has been
/// restarted or is a spare.
class GRADSYNC_API ElasticJob final {
 public:
  /// Talks to no other process yet. Throws `UsageError` if the launcher offers no store that outlives the ranks.
  explicit ElasticJob(const ElasticOptions& options = {});
  /// If the job has not ended, the other ranks go on without this one.
  ~ElasticJob();

  ElasticJob(ElasticJob&& other) noexcept;
  ElasticJob& operator=(ElasticJob&& other) noexcept;

  /// Returns the group of the present step. Before the first step it is a group of one, on which to make Reducers.
  [[nodiscard]] const ProcessGroup& group() const;

  // All processes register the same things in the same order, before the first step.

  /// Moves the Reducer to each new group, with its addresses, plan and options. Its gradients are zeros then. Sharding
  /// and `bucket_results` are rejected.
  void keep(Reducer& reducer);
  /// Registers state that the update changes and that is the same on all ranks: weights, and the optimiser's state. It
  /// may lie on the host or on the group's device. A process that lacks it, or is a step behind, gets another rank's.
  void keep(BufferList state);
  void keep(StateCallbacks state);
  /// Registers state that the first part of a step changes, such as BatchNorm's statistics or a random generator. It is
  /// copied before each step, and put back if that is repeated. It may differ between ranks. On a GPU, the copies are
  /// made on the current stream.
  void keep_forward_state(BufferList state);

  /// Plays the steps before `end`. Returns true in exactly one process, which may then report the result. Throws
  /// `GroupError` if the job has stopped or has evicted this rank. If either function throws anything else, this rank
  /// leaves the job and the exception is passed on.
  bool run(std::int64_t end, const std::function<void(const Turn&)>& compute,
           const std::function<void(const Turn&)>& update);

  /// Makes the present step the last, as for early stopping. All ranks must call it in that step, in either part.
  void end_early();

  /// Says what to save with a checkpoint, in the first part of a step, after the last one or after an error. Returns
  /// nothing if this process has no state worth saving: it has never been a rank, or its update was interrupted.
  [[nodiscard]] std::optional<ElasticProgress> progress() const;

  // `run` is a loop over these.

  /// Ends the last step, recovers if need be, and returns the next, or nothing once all ranks have reached `end`.
  std::optional<Turn> next(std::int64_t end);
  /// Separates the parts of a step. On a GPU it waits for the reductions, and throws `GroupError` if they are lost.
  void commit();
  /// Says that a `GroupError` has interrupted the step. Call `next` then.
  void retry();
  /// Leaves the job because of an error of this rank's own, which the other ranks log.
  void leave(const std::string& reason);
  /// Returns what `run` does, once `next` has returned nothing. Before that it throws `UsageError`.
  [[nodiscard]] bool reports() const;

 private:
  [[nodiscard]] detail::ElasticCore& core() const;

  std::shared_ptr<detail::ElasticCore> core_;
};

/// What a launcher needs to know of an elastic job.
struct ElasticStatus {
  enum class State : std::uint8_t { not_started, running, finished, stopped };

  State state = State::not_started;
  /// The fewest ranks with which the job goes on, once it is running.
  int min_size = 0;
  /// The processes that the job has gone on without since the last call, and that may still be there. A process is
  /// named by the `GRADSYNC_PROCESS_TAG` with which the launcher started it.
  std::vector<std::string> evicted{};
  /// The process in which `run` has returned true, from the job's end until that process destroys its `ElasticJob`.
  std::string reporter{};
};

/// A launcher's view of an elastic job. Its calls throw `Error` if the store cannot be reached.
class GRADSYNC_API ElasticWatcher final {
 public:
  /// Connects to the job's `StoreServer`.
  explicit ElasticWatcher(const StoreServerOptions& server);

  ElasticStatus status();
  /// Stops a job that waits in vain for a replacement, so that its ranks get their error at once.
  void stop(const std::string& reason);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace gradsync
