#pragma once

#include <optional>
#include <string>
#include <vector>

#include <gradsync/store.hpp>

#include "tools/cli/common/process.hpp"

namespace gradsync::cli {

/// Where a job's ranks are. All hosts have the same number of them.
struct JobLayout {
  int ranks_per_host = 1;
  int hosts = 1;
  int host_index = 0;
  /// The first host's address.
  std::string master_address = "127.0.0.1";
  /// The port that is left for the program. The store is on the next one. If it is unset, both are free ports, which
  /// only a job on one host can use.
  std::optional<int> master_port{};

  [[nodiscard]] int rank_of(int local_rank) const { return (host_index * ranks_per_host) + local_rank; }
};

/// This host's part of a job without MPI. On the first host it serves the store for as long as it lives.
class HostJob {
 public:
  /// Throws `UsageError` if it cannot serve the store.
  explicit HostJob(JobLayout layout);

  /// Returns a copy of `program` for each of this host's ranks, with the variables that `init` and PyTorch read. Only
  /// rank 0 reads standard input.
  [[nodiscard]] std::vector<Process> ranks(Process program) const;

  [[nodiscard]] const JobLayout& layout() const { return layout_; }
  /// Returns where the store is served, and what it demands of a client.
  [[nodiscard]] StoreServerOptions store() const;

 private:
  JobLayout layout_;
  std::optional<std::string> token_;
  std::optional<StoreServer> server_;
  int master_port_ = 0;
  int store_port_ = 0;
};

}  // namespace gradsync::cli
