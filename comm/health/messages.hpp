// The messages of the side channel, which are sent as JSON.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "comm/health/failure.hpp"

namespace gradsync::detail {

/// How far a Reducer has got in its current step.
struct Progress {
  std::int64_t step = -1;
  bool in_pass = false;
  /// A phrase that follows the rank's name in an error, such as `has not marked "w" ready`. It is empty if unknown.
  std::string text{};

  bool operator==(const Progress&) const = default;
};

/// A *communicator* is one source of operations: number 0 is the group, and each Reducer is another. A collective's
/// *sequence* is its position in its communicator, counted from 1, and so the same on all ranks.
struct CommunicatorStatus {
  struct Collective {
    std::uint64_t sequence = 0;
    std::uint64_t digest = 0;
    std::string text{};
    bool started = false;

    bool operator==(const Collective&) const = default;
  };

  /// The sequence number of the last collective that the rank has issued.
  std::uint64_t issued = 0;
  /// The collectives just before and after the first unfinished one, in order.
  std::vector<Collective> nearby{};
  Progress progress{};
  /// Whether the group or the Reducer has been destroyed, so that `issued` is final.
  bool closed = false;

  bool operator==(const CommunicatorStatus&) const = default;
};

/// How many sends and receives a rank has issued with one peer.
struct MessageCounts {
  /// This key in `Status::messages` means that the rank had too many peers to list.
  static constexpr int kNotKnown = -1;

  std::uint64_t sends = 0;
  std::uint64_t receives = 0;

  bool operator==(const MessageCounts&) const = default;
};

/// A collective's place in the launch order, for a backend such as NCCL on which all communicators share one order.
struct LaunchEntry {
  /// The position is counted from 1, across all communicators.
  std::uint64_t position = 0;
  int comm_id = 0;
  std::string text{};

  bool operator==(const LaunchEntry&) const = default;
};

/// What a rank reports about itself when another rank asks.
struct Status {
  /// The open communicators and the last few closed ones, by `comm_id`.
  std::map<int, CommunicatorStatus> communicators{};
  int communicators_opened = 0;
  /// The oldest unfinished operation in any communicator. Empty if there is none.
  std::string busy_with{};
  /// If `busy_with` is empty, an unfinished operation in a group that is related to this one by a split.
  std::string busy_elsewhere{};
  /// The launches just before and after the first unfinished one, in order.
  std::vector<LaunchEntry> launches{};
  /// The counts of sends and receives, by the peer's rank.
  std::map<int, MessageCounts> messages{};
  /// Whether the rank has left the group, and will issue nothing more.
  bool departed = false;

  bool operator==(const Status&) const = default;

  /// Marks the rank as departed, and drops the details that the other ranks no longer need.
  void depart() {
    departed = true;
    launches.clear();
    for (auto& [number, communicator] : communicators) communicator = {.issued = communicator.issued, .closed = true};
  }
};

/// Asks all other ranks for their `Status`.
struct Question {
  int asker = 0;
  /// Counts the asker's questions from 1.
  std::uint64_t serial = 0;
  /// Whether the asker will announce a failure once it has the answers.
  bool final = false;
  /// How many levels of the tree an answer goes up at once; see `Relay`.
  int hops = 1;
  /// The ranks that the asker has not heard from, as bits, six in each character. Empty means all.
  std::string missing{};

  [[nodiscard]] bool is_missing(int rank) const;
  void set_missing(const std::vector<bool>& ranks);
};

/// Asks the other ranks not to time out for this long.
struct Lease {
  std::int64_t milliseconds = 0;
};

/// The statuses of one or more ranks. A rank that leaves the group also sends its own, with an empty `question`.
struct Answers {
  struct Group {
    Status status{};
    std::vector<int> ranks{};
  };

  Question question{};
  std::vector<Group> groups{};

  static Answers departure(int rank, Status status) {
    Answers answers;
    answers.groups.emplace_back().status = std::move(status);
    answers.groups[0].ranks.push_back(rank);
    return answers;
  }
  [[nodiscard]] bool is_departure() const { return question.serial == 0; }
};

std::string encode(Report report);
std::string encode(const Question& question);
std::string encode(const Lease& lease);
/// Leaves out the statuses that do not fit. The asker still misses those, and asks again.
std::string encode(Answers answers);

/// `Message` is `Report`, `Question`, `Lease` or `Answers`. Throws if `text` does not encode one.
template <class Message>
Message decode(const std::string& text);

}  // namespace gradsync::detail
