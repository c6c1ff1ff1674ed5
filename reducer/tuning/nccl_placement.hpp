#pragma once

#include <vector>

#include "reducer/tuning/nccl_log.hpp"

namespace gradsync::detail::nccl_log {

/// Infers a run's world size and host count from a device list that may be shortened, missing, or mixed from several
/// jobs. The bus factor gives the world size, exactly for tens of ranks and roughly for thousands. Launchers put
/// equally many ranks on each host, in blocks or round-robin, and few such placements match the listed hostnames and
/// device numbers. If more than one does, the user has to choose with a flag.
class Placement {
 public:
  explicit Placement(const DeviceList& devices = {});

  /// The highest listed rank plus one, or 0.
  [[nodiscard]] int listed() const { return ranks_.empty() ? 0 : ranks_.back().rank + 1; }
  /// Whether several jobs printed their lists at once. Their rows may then be mixed too.
  [[nodiscard]] bool has_concurrent_jobs() const { return concurrent_jobs_; }

  // Unless there is exactly one answer, these two reject the log with an error that names the flag to give.
  [[nodiscard]] int ranks(const BusFactor& factor, const BenchmarkOptions& options) const;
  [[nodiscard]] int hosts(int ranks, const BenchmarkOptions& options) const;

 private:
  void keep_one_job();
  void keep_one_group();
  [[nodiscard]] bool has_device_numbers() const;
  [[nodiscard]] int listed_hosts() const;
  /// The host counts that divide `ranks` evenly and match the listed ranks.
  [[nodiscard]] std::vector<int> even_host_counts(int ranks) const;
  [[nodiscard]] bool fits(int ranks, int hosts, bool in_blocks, bool with_devices) const;

  std::vector<ListedRank> ranks_;  // sorted by rank
  bool is_truncated_ = false;
  bool concurrent_jobs_ = false;
};

}  // namespace gradsync::detail::nccl_log
