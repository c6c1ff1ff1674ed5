#include "comm/membership/election.hpp"

#include <fmt/core.h>

#include <algorithm>

#include <gradsync/error.hpp>

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

/// A step that fails twice with every rank present would fail again, and so would one in which three ranks have thrown.
constexpr int kMostFailuresWithoutLoss = 1;
constexpr int kMostThrows = 2;
/// Further spares stay registered, but are left out of the record until there is room.
constexpr std::size_t kMostSparesInRecord = 64;
constexpr const char* kSilent = "it does not answer, so it is stopped or cut off";

Epoch stop(Epoch next, std::string reason) {
  next.state = Epoch::State::stopped;
  next.reason = std::move(reason);
  return next;
}

std::string after_losses(const Epoch& next, const std::string& consequence) {
  std::string text;
  for (const Loss& loss : std::span(next.losses).first(std::min<std::size_t>(next.losses.size(), 3)))
    text += describe(loss) + ", ";
  return text.empty() ? consequence : text + "and " + consequence;
}

}  // namespace

Election::Election(const Ledger& ledger, Beacon& beacon, const MembershipRules& rules, const Epoch& current,
                   const Member& self)
    : ledger_(ledger),
      beacon_(beacon),
      rules_(rules),
      current_(current),
      self_(self),
      candidates_(current.spares),
      newcomers_seen_(current.newcomers_seen) {}

Clock::duration Election::patience() const { return std::min<Clock::duration>(rules_.timeout, 2s); }

Presence Election::presence_of(const Member& member) { return beacon_.probe(member, patience()); }

const Note* Election::note_of(const Member& member) {
  if (!notes_.contains(member.id)) {
    if (auto note = ledger_.note(current_.number, member)) notes_[member.id] = std::move(*note);
  }
  const auto found = notes_.find(member.id);
  return found == notes_.end() ? nullptr : &found->second;
}

void Election::read_newcomers() {
  std::erase_if(candidates_,
                [&](const Newcomer& one) { return current_.number > 0 && presence_of(one.member) == Presence::ended; });
  while (candidates_.size() < static_cast<std::size_t>(rules_.size) - current_.members.size() + kMostSparesInRecord) {
    auto newcomer = ledger_.newcomer(newcomers_seen_);
    if (!newcomer) break;
    candidates_.push_back(std::move(*newcomer));
    ++newcomers_seen_;
  }
}

Epoch Election::successor() const {
  return {.number = current_.number + 1,
          .step = current_.step,
          .has_trained = current_.has_trained,
          .fingerprint = current_.number == 0 ? rules_.fingerprint : current_.fingerprint,
          .min_size = rules_.min_size,
          .newcomers_seen = newcomers_seen_,
          .failures_without_loss = current_.failures_without_loss,
          .throws = current_.throws};
}

bool Election::is_own_turn() {
  if (waited() > rules_.replacement_timeout + 2 * rules_.timeout) return true;
  if (current_.number == 0) {
    for (int index = 0;; ++index) {
      const auto earlier = ledger_.newcomer(index);
      if (!earlier || earlier->member.id == self_.id) return true;
      if (presence_of(earlier->member) <= Presence::alive) return false;
    }
  }
  for (const Member& member : current_.members) {
    if (member.id == self_.id) break;
    const Note* note = note_of(member);
    if (presence_of(member) <= Presence::alive && (note != nullptr ? !note->leaves : waited() < patience()))
      return false;
  }
  return true;
}

// A newcomer cannot tell a silent job from one that it is cut off from, so it stops only one whose members have ended.
std::optional<Epoch> Election::poll_as_newcomer() {
  bool all_ended = true;
  for (const Member& member : current_.members) {
    const Presence presence = presence_of(member);
    if (presence == Presence::alive) last_heard_ = Clock::now();
    if (presence <= Presence::alive) return std::nullopt;
    all_ended = all_ended && presence == Presence::ended;
  }
  if (all_ended) return stop(successor(), "all of its ranks have ended, so no copy of its state is left");
  if (Clock::now() - last_heard_ > rules_.replacement_timeout)
    throw GroupError("this process cannot join the job, because none of its ranks answers");
  return std::nullopt;
}

Clock::duration Election::time_to_note(const Member& member) const {
  bool is_blamed = false;
  bool is_needed = current_.has_trained;
  for (const auto& [id, note] : notes_) {
    is_blamed = is_blamed || (note.failure.timed_out && std::ranges::count(note.failure.culprits, member.rank) > 0);
    is_needed = is_needed && (note.holding != Holding::whole || note.leaves);
  }
  // It may have the only copy of the state.
  if (is_needed) return rules_.replacement_timeout;
  return is_blamed ? patience() : rules_.timeout + patience();
}

bool Election::count_members(Epoch& next) {
  bool is_certain = true;
  std::size_t silent = 0;
  for (const Member& member : current_.members) {
    const Presence presence = presence_of(member);
    const Note* note = note_of(member);
    if (note != nullptr && note->leaves) {
      next.losses.push_back({member, note->failure.message.substr(0, 200)});
    } else if (presence == Presence::ended) {
      next.losses.push_back({member, "its process has ended"});
    } else if (presence == Presence::silent) {
      next.losses.push_back({member, kSilent});
      ++silent;
    } else if (note != nullptr && presence == Presence::alive) {
      next.members.push_back(member);
      if (next.reason.empty()) next.reason = note->failure.message;
    } else if (note == nullptr && waited() > time_to_note(member)) {
      next.losses.push_back({member, "it is stuck in its own code"});
    } else {
      is_certain = false;
    }
  }
  // A rank that cannot reach most of the others is probably the one that is cut off, so it lets them decide first.
  return is_certain && (silent <= next.members.size() || waited() > rules_.timeout + 3 * patience());
}

bool Election::admit_newcomers(Epoch& next) {
  read_newcomers();
  next.newcomers_seen = newcomers_seen_;
  std::vector<bool> is_taken(static_cast<std::size_t>(rules_.size));
  for (const Member& member : next.members) is_taken[static_cast<std::size_t>(member.rank)] = true;
  // At the start, a rank's number is kept for the process that the launcher has given it to.
  std::vector<bool> is_kept(is_taken.size(), current_.number == 0 && waited() < rules_.replacement_timeout);
  std::vector<Newcomer> alive;
  bool is_certain = true;
  for (const Newcomer& candidate : candidates_) {
    if (candidate.member.rank >= 0)
      is_kept.at(static_cast<std::size_t>(candidate.member.rank) % is_kept.size()) = false;
    const Presence presence = presence_of(candidate.member);
    is_certain = is_certain && presence != Presence::unknown;
    if (presence == Presence::ended || (current_.number > 0 && candidate.fingerprint != next.fingerprint)) continue;
    (presence == Presence::alive ? alive : next.spares).push_back(candidate);
  }
  const auto seat = [&](const Newcomer& newcomer, std::size_t rank) {
    if (rank >= is_taken.size() || is_taken[rank]) return false;
    is_taken[rank] = true;
    next.members.push_back(newcomer.member);
    next.members.back().rank = static_cast<int>(rank);
    return true;
  };
  std::erase_if(alive, [&](const Newcomer& one) { return seat(one, static_cast<std::size_t>(one.member.rank)); });
  std::erase_if(alive, [&](const Newcomer& one) {
    return seat(one, static_cast<std::size_t>(std::ranges::find(is_taken, false) - is_taken.begin()));
  });
  const bool is_full = std::ssize(next.members) == rules_.size;
  // A launcher starts no other process while a silent one is there.
  for (Newcomer& silent : is_full ? std::vector<Newcomer>() : std::exchange(next.spares, {})) {
    silent.member.rank = -1;
    next.losses.push_back({silent.member, kSilent});
  }
  next.spares.insert(next.spares.end(), alive.begin(), alive.end());
  std::ranges::sort(next.members, {}, &Member::rank);
  return std::ranges::count(is_kept, true) == 0 && (is_certain || (is_full && current_.number > 0));
}

bool Election::choose_source(Epoch& next) {
  const auto note_or_initial = [&](const Member& member) {
    const auto found = notes_.find(member.id);
    return found == notes_.end() ? Note() : found->second;
  };
  const auto merit = [&](const Member& member) {
    const Note note = note_or_initial(member);
    const bool is_whole = note.holding == Holding::whole;
    return std::tuple(is_whole, is_whole ? note.step : 0, note.holding == Holding::initial);
  };
  for (const auto& [id, note] : notes_) next.has_trained = next.has_trained || note.has_trained;
  if (next.members.empty()) return false;
  const Member& source = *std::ranges::max_element(next.members, {}, merit);
  const Note best = note_or_initial(source);
  next.source = source.rank;
  next.step = best.step;
  for (const Member& member : next.members) {
    const bool has_same = best.holding == Holding::whole && merit(member) == merit(source);
    if (!has_same && member.id != source.id) next.receivers.push_back(member.rank);
  }
  return best.holding == Holding::whole || (best.holding == Holding::initial && !next.has_trained);
}

void Election::count_repetitions(Epoch& next) {
  if (next.step != current_.step) next.failures_without_loss = next.throws = 0;
  if (current_.state != Epoch::State::running) return;
  if (next.losses.empty() && !next.reason.empty()) ++next.failures_without_loss;
  if (std::ranges::any_of(notes_, [](const auto& entry) { return entry.second.leaves; })) ++next.throws;
}

std::optional<Epoch> Election::poll() {
  if (current_.number > 0 && current_.find(self_.id) == nullptr) return poll_as_newcomer();
  if (!is_own_turn()) return std::nullopt;
  Epoch next = successor();
  if (!count_members(next) || !admit_newcomers(next)) return std::nullopt;

  const auto differs = [&](const Newcomer& one) { return one.fingerprint != next.fingerprint; };
  if (current_.number == 0 && std::ranges::any_of(candidates_, differs))
    return stop(next, "its processes differ in their options, their Reducers or the sizes of their state");
  const auto size = static_cast<int>(next.members.size());
  for (int rank = 0; rules_.shrinks && rank < size; ++rank) next.members[static_cast<std::size_t>(rank)].rank = rank;
  if (!choose_source(next)) return stop(next, after_losses(next, "no whole copy of its state is left"));
  count_repetitions(next);
  if (next.failures_without_loss > kMostFailuresWithoutLoss)
    return stop(next, fmt::format("step {} has failed twice with no rank lost: {}", next.step, next.reason));
  if (next.throws > kMostThrows)
    return stop(next, after_losses(next, fmt::format("that is the third error in step {}", next.step)));

  if (size >= rules_.min_size) {
    next.state = Epoch::State::running;
    return next;
  }
  const std::string too_few = fmt::format("it has {} of the {} ranks that it needs", size, rules_.min_size);
  if (rules_.shrinks && current_.state == Epoch::State::running) return stop(next, after_losses(next, too_few));
  // A loss is recorded before its replacement comes, since a launcher may have to end the lost process first.
  if (!next.losses.empty()) return next;
  if (waited() < rules_.replacement_timeout) return std::nullopt;
  return stop(next, fmt::format("{}, after waiting {:g} s for more", too_few, seconds(rules_.replacement_timeout)));
}

}  // namespace gradsync::detail
