#pragma once

#include <vector>

#include "reducer/tuning/nccl_log.hpp"
#include "reducer/tuning/nccl_rows.hpp"

namespace gradsync::detail::nccl_log {

/// The numbers of ranks for which an allreduce has a bus factor. There are none if `least > most`.
struct RankRange {
  explicit RankRange(const BusFactor& factor);

  [[nodiscard]] bool contains(int ranks) const { return ranks >= least && ranks <= most; }

  int least = 0;
  int most = 0;
};

/// Finds how many ranks and hosts a run had, from a device list that may be shortened, missing, or several jobs'.
///
/// The rows' bus factor gives the ranks, exactly for tens of ranks and roughly for thousands. The listed ranks give the
/// rest: launchers put equally many ranks on each host, in blocks or in turn, and few such placements agree with which
/// ranks share a host and with their device numbers. If more than one reading remains, the caller has to choose.
class Placement {
 public:
  /// For a run that lists no devices.
  Placement() = default;
  explicit Placement(const DeviceList& devices);

  /// The highest listed rank plus one, or 0.
  [[nodiscard]] int listed() const { return ranks_.empty() ? 0 : ranks_.back().rank + 1; }
  /// Whether several jobs printed their lists at once. Their rows may then be mixed too.
  [[nodiscard]] bool side_by_side() const { return side_by_side_; }

  // These two reject, with the flag that settles it, unless there is exactly one answer.
  [[nodiscard]] int ranks(const RankRange& range, const BenchmarkOptions& options) const;
  [[nodiscard]] int hosts(int ranks, const BenchmarkOptions& options) const;

 private:
  void keep_one_job();
  void keep_one_group();
  [[nodiscard]] bool numbers_devices() const;
  [[nodiscard]] int listed_hosts() const;
  /// The numbers of equal hosts that so many ranks can have been on.
  [[nodiscard]] std::vector<int> even_host_counts(int ranks) const;
  [[nodiscard]] bool fits(int ranks, int hosts, bool in_blocks, bool with_devices) const;

  /// By ascending rank.
  std::vector<ListedRank> ranks_;
  bool goes_on_ = false;
  bool side_by_side_ = false;
};

}  // namespace gradsync::detail::nccl_log
