#include "comm/diagnosis/verdict.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace gradsync::detail {
namespace {

using Record = FlightRecorder::Record;

const LaneStatus* find_lane(const Status& status, int lane) {
  const auto found = status.lanes.find(lane);
  return found == status.lanes.end() ? nullptr : &found->second;
}

const LaneStatus::Collective* find_collective(const std::optional<Status>& answer, int lane, std::uint64_t sequence) {
  const LaneStatus* own = answer ? find_lane(*answer, lane) : nullptr;
  if (own == nullptr) return nullptr;
  const auto found = std::ranges::find(own->nearby, sequence, &LaneStatus::Collective::sequence);
  return found == own->nearby.end() ? nullptr : &*found;
}

std::optional<Finding> find_difference(const Answers& answers, int lane, std::uint64_t sequence) {
  std::vector<std::optional<std::uint64_t>> digests(answers.size());
  for (std::size_t rank = 0; rank < answers.size(); ++rank) {
    if (const auto* issued = find_collective(answers[rank], lane, sequence)) digests[rank] = issued->digest;
  }
  const Camps camps = camps_of(digests);
  if (camps.size() < 2) return std::nullopt;
  const auto text_of = [&](std::size_t camp) {
    return find_collective(answers[static_cast<std::size_t>(camps[camp][0])], lane, sequence)->text;
  };
  return Finding{
      fmt::format("{} issued {} as collective {}, but {} issued {}{}", name_ranks(camps[0]), text_of(0), sequence,
                  name_ranks(camps[1]), text_of(1), text_of(0) == text_of(1) ? ", of other sizes or types" : ""),
      outvoted(camps), true};
}

/// The first place, up to the subject's, at which the ranks launched collectives of different lanes.
std::optional<Finding> find_crossing(const Record& subject, int self, const Answers& answers) {
  const auto launch_at = [&](int rank, std::uint64_t position) -> const Launch* {
    const auto& answer = answers[static_cast<std::size_t>(rank)];
    if (!answer) return nullptr;
    const auto found = std::ranges::find(answer->launches, position, &Launch::position);
    return found == answer->launches.end() ? nullptr : &*found;
  };
  const auto& own = answers[static_cast<std::size_t>(self)];
  if (!own) return std::nullopt;
  for (const Launch& launch : own->launches) {
    if (launch.position > subject.position) break;
    std::vector<std::optional<std::uint64_t>> lanes(answers.size());
    for (int rank = 0; rank < std::ssize(answers); ++rank) {
      if (const Launch* theirs = launch_at(rank, launch.position)) lanes[static_cast<std::size_t>(rank)] = theirs->lane;
    }
    const Camps camps = camps_of(lanes);
    if (camps.size() < 2) continue;
    return Finding{fmt::format("{} launched {} where {} launched {}, so {}", name_ranks(camps[0]),
                               launch_at(camps[0][0], launch.position)->text, name_ranks(camps[1]),
                               launch_at(camps[1][0], launch.position)->text, kOrderRule),
                   outvoted(camps), true};
  }
  return std::nullopt;
}

/// A rank that is itself waiting, or is done, is to blame only if no rank is simply absent.
enum class Blame : std::uint8_t { absent, elsewhere, behind, none };

struct Complaint {
  Blame blame = Blame::none;
  /// Follows the rank's name.
  std::string text{};
};

std::string describe(const Progress& progress, const Record& subject) {
  const bool other_step = progress.in_pass && progress.step != subject.label.step;
  return other_step ? fmt::format("{} in step {}", progress.text, progress.step) : progress.text;
}

Complaint complain_of_lateness(const Status& status, const Record& subject) {
  const LaneStatus* lane = find_lane(status, subject.lane);
  if (lane == nullptr && subject.lane < status.lanes_opened) {
    return {Blame::elsewhere, subject.lane == 0 ? "has released the group" : "has destroyed its Reducer"};
  }
  std::string text =
      lane != nullptr && !lane->progress.text.empty() ? describe(lane->progress, subject) : "has not issued it";
  for (const auto& [number, other] : status.lanes) {
    if (number != subject.lane && other.progress.in_pass) text += ", and " + describe(other.progress, subject);
  }
  if (status.busy_with.empty()) return {Blame::absent, text};
  return {Blame::elsewhere, fmt::format("{}: it is in {}", text, status.busy_with)};
}

Complaint complain(const std::optional<Status>& answer, const Record& subject, Occasion occasion) {
  if (!answer) return {Blame::absent, "gave no answer (it has left, or is stopped, killed or cut off)"};
  if (occasion == Occasion::error) return {};
  const LaneStatus* lane = find_lane(*answer, subject.lane);
  if (subject.sequence == 0 || lane == nullptr || lane->issued < subject.sequence) {
    return complain_of_lateness(*answer, subject);
  }
  const auto* issued = find_collective(answer, subject.lane, subject.sequence);
  if (issued == nullptr || issued->started) return {};
  return {Blame::behind, "has issued it, but not finished the work that comes first on its stream"};
}

Finding word(const std::map<std::string, std::vector<int>>& ranks_by_complaint) {
  constexpr std::size_t kMostClauses = 4;
  Finding finding;
  std::size_t clauses = 0;
  std::size_t unnamed = 0;
  for (const auto& [text, ranks] : ranks_by_complaint) {
    finding.culprits.insert(finding.culprits.end(), ranks.begin(), ranks.end());
    if (++clauses > kMostClauses) {
      unnamed += ranks.size();
      continue;
    }
    const bool each = ranks.size() > 1 && text.starts_with("has");
    finding.cause += fmt::format("{}{}{} {}", clauses > 1 ? "; " : "", each ? "each of " : "", name_ranks(ranks), text);
  }
  if (unnamed > 0) finding.cause += fmt::format("; {} more ranks are late", unnamed);
  return finding;
}

std::optional<Finding> find_latecomers(const Record& subject, int self, const Answers& answers, Occasion occasion) {
  const bool two_party = subject.signature.kind == Kind::send || subject.signature.kind == Kind::recv;
  std::array<std::map<std::string, std::vector<int>>, 4> by_blame;
  for (int rank = 0; rank < std::ssize(answers); ++rank) {
    if (two_party && rank != subject.signature.peer) continue;
    const Complaint complaint = complain(answers[static_cast<std::size_t>(rank)], subject, occasion);
    by_blame.at(static_cast<std::size_t>(complaint.blame))[complaint.text].push_back(rank);
  }
  for (const auto& complaints : std::span(by_blame).first(3)) {
    if (complaints.empty()) continue;
    Finding finding = word(complaints);
    if (finding.culprits.size() == answers.size()) break;
    if (two_party)
      finding.cause = fmt::format("rank {} is in {}, but {}", self, subject.signature.text(), finding.cause);
    return finding;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Finding> judge(const Record& subject, int self, const Answers& answers, Occasion occasion) {
  // Mismatched collectives can seem to finish, and leave a later one to hang. But a wait that has not failed yet may
  // have nothing to do with them.
  constexpr std::uint64_t kHistory = 8;
  const std::uint64_t back = occasion == Occasion::stall ? 1 : kHistory;
  std::optional<Finding> finding = find_crossing(subject, self, answers);
  for (auto sequence = std::max(subject.sequence, back) - back + 1; sequence <= subject.sequence && !finding;
       ++sequence) {
    finding = find_difference(answers, subject.lane, sequence);
  }
  const bool involves_others =
      subject.sequence != 0 || subject.signature.kind == Kind::send || subject.signature.kind == Kind::recv;
  if (!finding && (involves_others || occasion == Occasion::error))
    finding = find_latecomers(subject, self, answers, occasion);
  if (finding) std::ranges::sort(finding->culprits);
  return finding;
}

}  // namespace gradsync::detail
