#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <string>
#include <vector>

#include "comm/base/deadline.hpp"
#include "comm/base/reject.hpp"

namespace gradsync::detail::remote {

/// The settings that the parts of an agent share. They never change after start-up.
struct Settings {
  int rank = 0;
  /// The workers' names, by rank.
  std::vector<std::string> names{};
  Timeout timeout{};
  int threads = 1;
  std::size_t max_in_flight_bytes = 0;
  pid_t process = getpid();

  [[nodiscard]] int size() const { return static_cast<int>(names.size()); }

  /// Names a worker for error messages, as `worker "name" (rank 2)` or, if it has no name, as `rank 2`.
  [[nodiscard]] std::string name(int worker) const {
    const std::string& given = names.at(static_cast<std::size_t>(worker));
    return given.empty() ? fmt::format("rank {}", worker) : fmt::format("worker {:?} (rank {})", given, worker);
  }

  /// A forked child has none of the agent's threads, and would write into the MPI queues of its parent.
  [[nodiscard]] bool in_forked_child() const { return getpid() != process; }
  void require_own_process() const {
    if (in_forked_child()) reject("an agent cannot be used in a forked child of the process that made it");
  }
};

}  // namespace gradsync::detail::remote
