// What travels on the side channel, as JSON.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "comm/health/failure.hpp"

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

struct Question {
  int asker = 0;
  /// Counts the asker's questions from 1.
  std::uint64_t serial = 0;
  /// Whether the asker will announce a failure once it has the answers.
  bool final = false;

  bool operator==(const Question&) const = default;
};

/// Asks the other ranks not to time out for this long.
struct Lease {
  std::int64_t milliseconds = 0;
};

/// A departure is an answer to no question.
struct Answer {
  int rank = 0;
  Question question{};
  Status status{};
};

std::string encode(Report report);
std::string encode(const Question& question);
std::string encode(const Lease& lease);
std::string encode(Answer answer);

/// For the four types above. Throws for anything else.
template <class Message>
Message decode(const std::string& text);

}  // namespace gradsync::detail
