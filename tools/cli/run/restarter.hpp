#pragma once

#include <chrono>
#include <map>

#include <gradsync/elastic.hpp>

#include "tools/cli/common/host_job.hpp"
#include "tools/cli/common/supervisor.hpp"

namespace gradsync::cli {

/// Decides what `gradsync run` does about the processes that an elastic job loses. It learns of the job from its store.
class Restarter {
 public:
  /// `job` must outlive it.
  Restarter(const HostJob& job, std::vector<Process> ranks, int restarts, int spares);

  /// Returns the processes that have been started so far, by their index: the ranks, the spares and their successors.
  [[nodiscard]] const std::vector<Process>& processes() const { return processes_; }
  /// Returns a name for messages, such as "rank 2". It is the rank that the process was started as.
  [[nodiscard]] std::string name_of(int index) const;

  Remedy remedy(const ProcessFailure& failure);
  /// Returns the processes that the job has evicted, and that have had time to say so and exit.
  std::vector<int> unwanted();

 private:
  using Clock = std::chrono::steady_clock;

  void add(Process process);
  [[nodiscard]] std::string tag_of(std::size_t index) const;
  void refresh();
  /// Returns whether the job may have enough ranks without a restart. If it has not, this stops it.
  bool can_go_on(const std::string& event);

  const HostJob& job_;
  std::vector<Process> processes_;
  int restarts_left_;
  /// How many of this host's processes have not failed.
  int alive_ = 0;
  /// This is empty while the store cannot be reached.
  std::optional<ElasticWatcher> watcher_;
  ElasticStatus status_;
  std::map<int, Clock::time_point> evicted_at_;
};

}  // namespace gradsync::cli
