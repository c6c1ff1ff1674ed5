#pragma once

#include <map>
#include <optional>

#include "comm/membership/beacon.hpp"

namespace gradsync::detail {

struct MembershipRules {
  int size = 1;
  /// If this equals `size` and `shrinks` is false, a lost rank must be replaced.
  int min_size = 1;
  bool shrinks = false;
  Timeout timeout{};
  Timeout replacement_timeout{};
  std::uint64_t fingerprint = 0;
};

/// Works out, in one process, what the epoch after `current` should be.
///
/// The job is safe whatever anybody proposes, because only the first proposal counts and an epoch's group needs all of
/// its members for every step. So the rules here serve only to decide soon and to evict nobody without need. A member
/// leaves the work to one with a lower rank if it can, so that a recovery takes a linear number of calls of the store.
class Election {
 public:
  /// All arguments must outlive it.
  Election(const Ledger& ledger, Beacon& beacon, const MembershipRules& rules, const Epoch& current,
           const Member& self);
  ~Election() { beacon_.end_probes(); }
  Election(const Election&) = delete;
  Election& operator=(const Election&) = delete;

  /// Returns a proposal once this process has one. Throws `GroupError` if it is a newcomer that waits in vain.
  std::optional<Epoch> poll();

 private:
  [[nodiscard]] Clock::duration waited() const { return Clock::now() - began_; }
  /// How long a process may take to answer a probe.
  [[nodiscard]] Clock::duration patience() const;
  Presence presence_of(const Member& member);
  const Note* note_of(const Member& member);
  void read_newcomers();

  bool is_own_turn();
  std::optional<Epoch> poll_as_newcomer();
  /// Sorts the members into those that stay and the losses. Returns false if that cannot be told yet.
  bool count_members(Epoch& next);
  /// How long the job waits for a member that answers probes but writes no note.
  [[nodiscard]] Clock::duration time_to_note(const Member& member) const;
  /// Adds newcomers while there is room. Returns false if it is worth waiting for more.
  bool admit_newcomers(Epoch& next);
  /// Returns false if no member has a state from which the job may go on.
  bool choose_source(Epoch& next);
  void count_repetitions(Epoch& next);
  [[nodiscard]] Epoch successor() const;

  const Ledger& ledger_;
  Beacon& beacon_;
  const MembershipRules& rules_;
  const Epoch& current_;
  const Member& self_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point last_heard_ = began_;
  std::map<std::string, Note> notes_;
  /// The spares, and the newcomers that have registered since, in that order.
  std::vector<Newcomer> candidates_;
  int newcomers_seen_;
};

}  // namespace gradsync::detail
