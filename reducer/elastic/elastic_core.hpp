#pragma once

#include <future>
#include <list>
#include <optional>

#include <gradsync/elastic.hpp>

#include "comm/group/host_exchange.hpp"
#include "comm/membership/membership.hpp"
#include "reducer/elastic/kept_reducer.hpp"
#include "reducer/elastic/kept_state.hpp"

namespace gradsync::detail {

/// How far a job has got. It is part of the state, and travels with it.
struct JobProgress {
  std::int64_t step = 0;
  std::int64_t batch = 0;
  bool has_trained = false;
  bool has_ended_early = false;
  std::vector<ReducerProgress> reducers{};
};

/// Takes an `ElasticJob` from step to step, and from a failed group to the next.
class ElasticCore : public Inheritable {
 public:
  explicit ElasticCore(const ElasticOptions& options);
  ~ElasticCore();

  [[nodiscard]] const ProcessGroup& group() const { return group_; }
  /// Throws `UsageError` once the job has started.
  KeptState& state_to_add_to();
  void keep(const Reducer& reducer);

  // These are the `ElasticJob`'s calls of the same names.

  std::optional<Turn> next(std::int64_t end);
  void commit();
  void retry();
  void end_early();
  void leave(const std::string& reason) noexcept;
  [[nodiscard]] bool reports() const;
  [[nodiscard]] std::optional<ElasticProgress> progress() const {
    return holding_ == Holding::whole ? std::optional(ElasticProgress{progress_.step, progress_.batch}) : std::nullopt;
  }

 private:
  enum class Phase : std::uint8_t { registering, between_steps, computing, updating, over };

  [[nodiscard]] Failure& failure() const { return *Access::backend(group_).context().failure; }
  [[nodiscard]] std::uint64_t collectives() const;
  [[nodiscard]] Note note(Report failure) const;
  void set_phase(Phase phase);

  /// Throws `UsageError` if the job has finished at an earlier step.
  [[nodiscard]] std::nullopt_t no_more_steps(std::int64_t end) const;
  void start();
  void end_step();
  /// Returns whether the ranks must change their group before the next step, or have found the job finished.
  bool must_regroup(std::int64_t end);
  /// Leaves the present epoch, and returns when this rank can play a step in another or the job has finished.
  void recover(Report report);
  /// Sets up each epoch that the membership arrives at, until one succeeds.
  void enter_epochs();
  void leave_group();
  void share_state();
  void log_recovery(Clock::time_point failed_at);
  /// Destroys `garbage`. On the host another thread does, because a connection to a lost rank may take seconds to
  /// close.
  void discard(std::shared_ptr<void> garbage);

  ElasticOptions options_;
  Membership membership_;
  std::list<std::future<void>> discarding_;
  ProcessGroup group_;
  /// While the job lacks ranks, this tells all of them at once that rank 0 has seen a newcomer.
  std::unique_ptr<HostExchange> newcomer_flag_;
  KeptState state_;
  std::vector<KeptReducer> reducers_;

  Phase phase_ = Phase::registering;
  bool has_left_ = false;
  bool is_last_step_ = false;
  Holding holding_ = Holding::initial;
  /// The progress before the present step, and the Reducers' at its `commit`.
  JobProgress progress_;
  std::vector<ReducerProgress> committed_;
  std::uint64_t collectives_at_commit_ = 0;
};

}  // namespace gradsync::detail
