// What a rank says about itself when it is asked.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gradsync::detail {

/// Where a Reducer stands.
struct Progress {
  std::int64_t step = -1;
  bool in_pass = false;
  /// Follows "rank 2": `has not marked "w" ready`. Empty if it is not known.
  std::string text{};
};

/// A *communicator* is one source of operations: number 0 is the group, and each Reducer is another. A collective's
/// *sequence* is its position in its communicator, counted from 1, and so the same on all ranks.
struct CommunicatorStatus {
  struct Collective {
    std::uint64_t sequence = 0;
    std::uint64_t digest = 0;
    std::string text{};
    bool started = false;
  };

  /// The last sequence issued.
  std::uint64_t issued = 0;
  /// Those around the first that is unfinished, in order.
  std::vector<Collective> nearby{};
  Progress progress{};
  /// Whether the group or the Reducer has been destroyed, so that `issued` is final.
  bool closed = false;
};

/// How many sends and receives a rank has issued with one peer.
struct MessageCounts {
  /// In place of a peer, this says that there were too many peers to list.
  static constexpr int kNotKnown = -1;

  std::uint64_t sends = 0;
  std::uint64_t receives = 0;
};

/// A collective's place where all communicators share one order, as on NCCL.
struct Launch {
  /// Counted from 1, over all communicators.
  std::uint64_t position = 0;
  int comm_id = 0;
  std::string text{};
};

struct Status {
  /// The open ones, and the last few that were closed.
  std::map<int, CommunicatorStatus> communicators{};
  int communicators_opened = 0;
  /// The oldest unfinished operation in any communicator. Empty if there is none.
  std::string busy_with{};
  /// Otherwise, one in a group that this one was split from or into.
  std::string busy_elsewhere{};
  /// Those around the first that is unfinished, in order.
  std::vector<Launch> launches{};
  /// By peer.
  std::map<int, MessageCounts> messages{};
  /// Whether the rank has left the group, and will issue nothing more.
  bool departed = false;

  /// Keeps only what the others need to know of a rank that has left.
  void depart() {
    departed = true;
    launches.clear();
    for (auto& [number, communicator] : communicators) communicator = {.issued = communicator.issued, .closed = true};
  }
};

}  // namespace gradsync::detail
