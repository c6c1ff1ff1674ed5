#pragma once

#include <memory>
#include <vector>

#include <gradsync/init.hpp>

#include "comm/base/log.hpp"
#include "comm/membership/election.hpp"

namespace gradsync::detail {

/// This process's place in an elastic job. It outlives the job's groups, and makes one for each epoch.
class Membership {
 public:
  /// Only reads the variables. Throws `UsageError` if they name no store that outlives the ranks.
  explicit Membership(const InitOptions& options);

  [[nodiscard]] int size() const { return launch_.size; }
  [[nodiscard]] const Epoch& epoch() const { return epoch_; }
  /// Returns this process's rank in the present epoch, or -1.
  [[nodiscard]] int rank() const;

  // These return once this process is a member of a running epoch, or the job has finished. They throw `GroupError` if
  // the job has stopped, has evicted this process, or has lost its store.

  void join(const MembershipRules& rules);
  /// Ends the present epoch.
  void move_on(const Note& note);

  /// Collective over the epoch's members. Throws `GroupError` if any of them is lost meanwhile.
  ProcessGroup make_group();
  /// Whether a newcomer has registered since the epoch began. It asks the store only now and then.
  bool has_newcomer();
  /// Records that all members have played the steps before `end`, unless another epoch has been decided first.
  void finish(std::int64_t end);
  /// Whether `finish` was first called in this process.
  [[nodiscard]] bool has_finished_first() const;
  /// Records, in that process, that it has had the time to save the result.
  void confirm_report() noexcept;
  /// Tells the others that this process has had an error, and stops the job if all members have.
  void leave(const Note& note) noexcept;

  [[nodiscard]] bool has_losses() const { return !losses_.empty(); }
  /// Returns the losses since the last call.
  std::vector<Loss> take_losses() { return std::exchange(losses_, {}); }
  [[nodiscard]] Clock::time_point failed_at() const { return beacon_->broken_at(); }

 private:
  /// Runs `call`, and turns an error of the store into a `GroupError` that says so.
  template <class Call>
  void with_store(Call call);
  void follow_epochs(const Note& note);
  void advance(Epoch next);

  InitOptions options_;
  Launch launch_;
  std::function<Store()> open_store_;
  /// A host of the job, which helps to choose an interface.
  std::string known_host_;
  MembershipRules rules_;
  Member self_;
  /// `join` makes these two.
  std::unique_ptr<Ledger> ledger_;
  std::unique_ptr<Beacon> beacon_;
  Epoch epoch_;
  std::vector<Loss> losses_;
  Clock::time_point asked_at_;
};

}  // namespace gradsync::detail
