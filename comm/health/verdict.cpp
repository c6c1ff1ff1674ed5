#include "comm/health/verdict.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace gradsync::detail {
namespace {

using Record = FlightRecorder::Record;

const CommunicatorStatus* find_communicator(const Status& status, int comm_id) {
  const auto found = status.communicators.find(comm_id);
  return found == status.communicators.end() ? nullptr : &found->second;
}

const CommunicatorStatus::Collective* find_collective(const PeerStatus& answer, int comm_id, std::uint64_t sequence) {
  const CommunicatorStatus* own = answer.status ? find_communicator(*answer.status, comm_id) : nullptr;
  if (own == nullptr) return nullptr;
  const auto found = std::ranges::find(own->nearby, sequence, &CommunicatorStatus::Collective::sequence);
  return found == own->nearby.end() ? nullptr : &*found;
}

/// Blames the ranks outside the largest of `groups`. Those of the `size` ranks that are in no group may still join one.
Finding blame_minority(std::string cause, const RankGroups& groups, std::size_t size) {
  std::size_t undecided = size;
  for (const auto& group : groups) undecided -= group.size();
  return {.cause = std::move(cause),
          .culprits = outvoted(groups),
          .unrecoverable = true,
          .provisional = undecided > 0 && groups[1].size() + undecided >= groups[0].size()};
}

std::optional<Finding> find_mismatch_at(const PeerStatuses& answers, int comm_id, std::uint64_t sequence) {
  std::vector<std::optional<std::uint64_t>> digests(answers.size());
  for (std::size_t rank = 0; rank < answers.size(); ++rank) {
    if (const auto* issued = find_collective(answers[rank], comm_id, sequence)) digests[rank] = issued->digest;
  }
  const RankGroups groups = group_by_value(digests);
  if (groups.size() < 2) return std::nullopt;
  const auto text_of = [&](std::size_t group) {
    return find_collective(answers[static_cast<std::size_t>(groups[group][0])], comm_id, sequence)->text;
  };
  return blame_minority(
      fmt::format("{} issued {} as collective {}, but {} issued {}{}", name_ranks(groups[0]), text_of(0), sequence,
                  name_ranks(groups[1]), text_of(1),
                  text_of(0) == text_of(1) ? ", of other sizes or types, or for other parameters" : ""),
      groups, answers.size());
}

/// Finds the first launch position, up to the subject's, at which ranks launched for different communicators.
std::optional<Finding> find_order_mismatch(const Record& subject, int self, const PeerStatuses& answers) {
  const auto launch_at = [&](int rank, std::uint64_t position) -> const LaunchEntry* {
    const auto& answer = answers[static_cast<std::size_t>(rank)].status;
    if (!answer) return nullptr;
    const auto found = std::ranges::find(answer->launches, position, &LaunchEntry::position);
    return found == answer->launches.end() ? nullptr : &*found;
  };
  const auto& own = answers[static_cast<std::size_t>(self)].status;
  if (!own) return std::nullopt;
  for (const LaunchEntry& launch : own->launches) {
    if (launch.position > subject.position) break;
    std::vector<std::optional<std::uint64_t>> communicators(answers.size());
    for (int rank = 0; rank < std::ssize(answers); ++rank) {
      if (const LaunchEntry* theirs = launch_at(rank, launch.position))
        communicators[static_cast<std::size_t>(rank)] = theirs->comm_id;
    }
    const RankGroups groups = group_by_value(communicators);
    if (groups.size() < 2) continue;
    return blame_minority(fmt::format("{} launched {} where {} launched {}, so {}", name_ranks(groups[0]),
                                      launch_at(groups[0][0], launch.position)->text, name_ranks(groups[1]),
                                      launch_at(groups[1][0], launch.position)->text, kOrderRule),
                          groups, answers.size());
  }
  return std::nullopt;
}

/// The kinds of evidence against a rank, strongest first. Only the ranks with the strongest kind are named.
enum class Blame : std::uint8_t {
  /// The rank has left the group or destroyed its Reducer, so it will never issue the operation.
  left,
  /// The rank reports that it has not issued the operation, and is not blocked in any other.
  absent,
  /// The rank has not answered since this rank began to wait.
  silent,
  /// The rank answered an earlier question, but not the last.
  stopped_answering,
  /// The rank is blocked in another operation.
  elsewhere,
  /// The rank has issued the operation, but its stream has not reached it.
  behind,
  none
};

constexpr const char* kNoAnswerText = "gave no answer (it is stopped, killed or cut off)";

struct Evidence {
  Blame blame = Blame::none;
  /// A phrase that follows the rank's name in the error.
  std::string text{};
};

std::string describe(const Progress& progress, const Record& subject) {
  const bool other_step = progress.in_pass && progress.step != subject.label.step;
  return other_step ? fmt::format("{} in step {}", progress.text, progress.step) : progress.text;
}

bool is_message(const Record& subject) { return !subject.messages.empty(); }

/// Returns `subject` with only its messages to and from `rank`. It is empty if `subject` has messages, but none of
/// those.
std::optional<Record> as_seen_by(int rank, Record subject) {
  if (!is_message(subject)) return subject;
  std::erase_if(subject.messages, [&](const auto& message) { return message.route.peer != rank; });
  return is_message(subject) ? std::optional(std::move(subject)) : std::nullopt;
}

/// Returns whether the rank has issued its part of `subject`, or nothing if its status does not show that.
std::optional<bool> has_issued(const Status& status, const Record& subject, int self) {
  if (is_message(subject)) {
    if (status.messages.contains(MessageCounts::kNotKnown)) return std::nullopt;
    const auto found = status.messages.find(self);
    const MessageCounts counts = found == status.messages.end() ? MessageCounts{} : found->second;
    return std::ranges::all_of(subject.messages, [&](const auto& message) {
      return (message.route.sends ? counts.receives : counts.sends) >= message.number;
    });
  }
  if (subject.sequence == 0) return std::nullopt;
  if (const CommunicatorStatus* communicator = find_communicator(status, subject.comm_id))
    return communicator->issued >= subject.sequence;
  return subject.comm_id >= status.communicators_opened ? std::optional(false) : std::nullopt;
}

Evidence departure_evidence(const Status& status, const Record& subject, int self) {
  const CommunicatorStatus* communicator = find_communicator(status, subject.comm_id);
  const bool closed = status.departed || (communicator != nullptr && communicator->closed);
  if (!closed || has_issued(status, subject, self) != false) return {};
  const bool left_group = status.departed || subject.comm_id == 0;
  return {Blame::left,
          fmt::format("has {} without issuing it", left_group ? "left the group" : "destroyed its Reducer")};
}

Evidence straggler_evidence(const Status& status, const Record& subject) {
  const CommunicatorStatus* communicator = find_communicator(status, subject.comm_id);
  std::string text = communicator != nullptr && !communicator->progress.text.empty()
                         ? describe(communicator->progress, subject)
                         : "has not issued it";
  for (const auto& [number, other] : status.communicators) {
    if (number != subject.comm_id && other.progress.in_pass) text += ", and " + describe(other.progress, subject);
  }
  const std::string& busy = status.busy_with.empty() ? status.busy_elsewhere : status.busy_with;
  if (busy.empty()) return {Blame::absent, text};
  return {Blame::elsewhere, fmt::format("{}: it is in {}", text, busy)};
}

Evidence status_evidence(const PeerStatus& answer, const Record& subject, int self, Trigger trigger) {
  if (!answer.status) return {};
  const Status& status = *answer.status;
  if (Evidence evidence = departure_evidence(status, subject, self); evidence.blame != Blame::none) return evidence;
  const auto issued = has_issued(status, subject, self);
  if (status.departed) {
    if (!status.busy_with.empty()) return {Blame::silent, "has ended in the middle of " + status.busy_with};
    return issued ? Evidence{} : Evidence{Blame::stopped_answering, "has left the group"};
  }
  if (trigger == Trigger::error) return {};
  // A peer that has issued the matching send or receive may still be blocked in an earlier one.
  if (issued == false || (is_message(subject) && !status.busy_with.empty())) return straggler_evidence(status, subject);
  const auto* collective = find_collective(answer, subject.comm_id, subject.sequence);
  if (collective == nullptr || collective->started) return {};
  const bool names_other_work = !status.busy_with.empty() && !status.busy_with.starts_with(subject.label.text());
  return {Blame::behind, "has issued it, but not finished the work that comes first on its stream" +
                             (names_other_work ? ", which is " + status.busy_with : "")};
}

Evidence evidence_against(const PeerStatus& answer, const Record& subject, int self, Trigger trigger) {
  Evidence evidence = status_evidence(answer, subject, self, trigger);
  if (answer.reply == PeerStatus::Reply::answered || evidence.blame <= Blame::absent) return evidence;
  if (answer.reply == PeerStatus::Reply::pending) return {};
  return {answer.status ? Blame::stopped_answering : Blame::silent, kNoAnswerText};
}

Finding make_finding(const std::map<std::string, std::vector<int>>& ranks_by_text, Blame blame, const Record& subject,
                     int self) {
  constexpr std::size_t kMostClauses = 4;
  Finding finding{.unrecoverable = blame == Blame::left};
  std::size_t clauses = 0;
  std::size_t unnamed = 0;
  for (const auto& [text, ranks] : ranks_by_text) {
    finding.culprits.insert(finding.culprits.end(), ranks.begin(), ranks.end());
    if (++clauses > kMostClauses) {
      unnamed += ranks.size();
      continue;
    }
    const bool each = ranks.size() > 1 && text.starts_with("has");
    finding.cause += fmt::format("{}{}{} {}", clauses > 1 ? "; " : "", each ? "each of " : "", name_ranks(ranks), text);
  }
  if (unnamed > 0) finding.cause += fmt::format("; {} more ranks are late", unnamed);
  if (is_message(subject))
    finding.cause = fmt::format("rank {} is in {}, but {}", self, subject.signature.text(), finding.cause);
  return finding;
}

std::optional<Finding> find_stragglers(const Record& subject, int self, const PeerStatuses& answers, Trigger trigger) {
  std::map<Blame, std::map<std::string, std::vector<int>>> by_blame;
  std::vector<int> unanswered;
  bool any_pending = false;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    const auto own_part = as_seen_by(rank, subject);
    if (!own_part) continue;
    const PeerStatus& answer = answers[static_cast<std::size_t>(rank)];
    const Evidence evidence = evidence_against(answer, *own_part, self, trigger);
    by_blame[evidence.blame][evidence.text].push_back(rank);
    if (answer.reply != PeerStatus::Reply::answered && evidence.blame > Blame::absent) unanswered.push_back(rank);
    any_pending = any_pending || answer.reply == PeerStatus::Reply::pending;
  }
  const auto& [blame, ranks_by_text] = *by_blame.begin();
  // A rank that waits for something else may be waiting for one that has not answered yet.
  if (blame == Blame::none || (blame >= Blame::elsewhere && any_pending)) return std::nullopt;
  Finding finding = make_finding(ranks_by_text, blame, subject, self);
  if (finding.culprits.size() == answers.size()) return std::nullopt;
  // Blame nobody if there is both a straggler and a silent rank. The straggler may be waiting for the silent rank
  // outside gradsync, or the silent rank may only have lost its side channel, and the two cases look the same.
  if (blame == Blame::absent && !unanswered.empty())
    return Finding{fmt::format("{} {}, and {}", name_ranks(unanswered), kNoAnswerText, finding.cause)};
  return finding;
}

/// If the peer of a send or receive is blocked in another operation, blames the silent ranks instead of that peer.
std::optional<Finding> find_root_cause(const Record& subject, int self, const PeerStatuses& answers, Trigger trigger) {
  const auto is_blocked = [&](const FlightRecorder::NumberedMessage& message) {
    const int peer = message.route.peer;
    const Record own_part = as_seen_by(peer, subject).value_or(subject);
    return evidence_against(answers.at(static_cast<std::size_t>(peer)), own_part, self, trigger).blame ==
           Blame::elsewhere;
  };
  if (std::ranges::none_of(subject.messages, is_blocked)) return std::nullopt;
  std::vector<int> silent;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (answers[static_cast<std::size_t>(rank)].reply == PeerStatus::Reply::silent) silent.push_back(rank);
  }
  if (silent.empty()) return std::nullopt;
  return make_finding({{kNoAnswerText, silent}}, Blame::silent, subject, self);
}

}  // namespace

std::optional<Finding> judge(const Record& subject, int self, const PeerStatuses& answers, Trigger trigger) {
  // Mismatched collectives can appear to finish and make a later one hang, so earlier ones are compared too. That is
  // skipped for a stall, which may be unrelated to them.
  constexpr std::uint64_t kHistory = 8;
  const std::uint64_t back = trigger == Trigger::stall ? 1 : kHistory;
  std::optional<Finding> finding = find_order_mismatch(subject, self, answers);
  for (auto sequence = std::max(subject.sequence, back) - back + 1; sequence <= subject.sequence && !finding;
       ++sequence) {
    finding = find_mismatch_at(answers, subject.comm_id, sequence);
  }
  if (!finding) finding = find_root_cause(subject, self, answers, trigger);
  if (!finding && (subject.sequence != 0 || is_message(subject) || trigger == Trigger::error))
    finding = find_stragglers(subject, self, answers, trigger);
  if (finding) std::ranges::sort(finding->culprits);
  return finding;
}

bool takes_part(int rank, const Record& subject) {
  return is_message(subject) ? as_seen_by(rank, subject).has_value() : subject.sequence != 0;
}

std::string describe_loss(std::span<const int> ranks) {
  return name_ranks(ranks) + " ended without leaving the group (killed or crashed)";
}

std::optional<Finding> judge_departures(const Record& subject, int self, const std::map<int, Status>& departed) {
  std::map<std::string, std::vector<int>> ranks_by_text;
  for (const auto& [rank, status] : departed) {
    const auto own_part = as_seen_by(rank, subject);
    if (!own_part) continue;
    const Evidence evidence = departure_evidence(status, *own_part, self);
    if (evidence.blame == Blame::left) ranks_by_text[evidence.text].push_back(rank);
  }
  return ranks_by_text.empty() ? std::nullopt : std::optional(make_finding(ranks_by_text, Blame::left, subject, self));
}

}  // namespace gradsync::detail
