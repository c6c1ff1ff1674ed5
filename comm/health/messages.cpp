#include "comm/health/messages.hpp"

#include <nlohmann/json.hpp>

#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, message, culprits, timed_out)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Question, asker, serial, final, hops, missing)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lease, milliseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, step, in_pass, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommunicatorStatus::Collective, sequence, digest, text, started)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommunicatorStatus, issued, nearby, progress, closed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LaunchEntry, position, comm_id, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MessageCounts, sends, receives)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Status, communicators, communicators_opened, busy_with, busy_elsewhere, launches,
                                   messages, departed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answers::Group, status, ranks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answers, question, groups)

namespace {

std::string dump(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

constexpr std::size_t kRanksPerCharacter = 6;
/// JSON escapes none of the 64 characters from this one on, except for the backslash.
constexpr char kNoRanks = '0';

/// Makes a status small enough for one message.
void shorten(Answers::Group& group, std::size_t most_bytes) {
  // The receiver reads a missing peer as zero messages, so send the counts of all peers or of none.
  constexpr std::size_t kMostPeers = 512;
  constexpr std::size_t kMostRanks = 4400;
  if (group.status.messages.size() > kMostPeers) group.status.messages = {{MessageCounts::kNotKnown, {}}};
  group.ranks.resize(std::min(group.ranks.size(), kMostRanks));
  // Drop the details of the newest communicators until it fits. Only dozens of Reducers make it too long.
  auto& communicators = group.status.communicators;
  for (auto communicator = communicators.rbegin();
       communicator != communicators.rend() && dump(group).size() > most_bytes; ++communicator) {
    communicator->second = {.issued = communicator->second.issued, .closed = communicator->second.closed};
  }
}

}  // namespace

bool Question::is_missing(int rank) const {
  const auto index = static_cast<std::size_t>(rank);
  if (missing.empty()) return true;
  const auto bits = static_cast<unsigned>(missing.at(index / kRanksPerCharacter) - kNoRanks);
  return ((bits >> (index % kRanksPerCharacter)) & 1U) != 0;
}

void Question::set_missing(const std::vector<bool>& ranks) {
  missing.assign((ranks.size() / kRanksPerCharacter) + 1, kNoRanks);
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    char& bits = missing[rank / kRanksPerCharacter];
    if (ranks[rank]) bits = static_cast<char>(bits + (1 << (rank % kRanksPerCharacter)));
  }
}

std::string encode(Report report) {
  // These limits keep it under `SideChannel::kMostBytes`: in JSON a character takes up to 6 bytes, and a rank 11.
  report.message.resize(std::min<std::size_t>(report.message.size(), 4096));
  report.culprits.resize(std::min<std::size_t>(report.culprits.size(), 2048));
  return dump(report);
}

std::string encode(const Question& question) { return dump(question); }

std::string encode(const Lease& lease) { return dump(lease); }

std::string encode(Answers answers) {
  std::vector<Answers::Group> groups = std::exchange(answers.groups, {});
  const std::size_t room_bytes = SideChannel::kMostBytes - dump(answers).size();
  std::size_t used_bytes = 0;
  for (Answers::Group& group : groups) {
    shorten(group, room_bytes - 1);
    used_bytes += dump(group).size() + 1;
    if (used_bytes > room_bytes) break;
    answers.groups.push_back(std::move(group));
  }
  return dump(answers);
}

template <class Message>
Message decode(const std::string& text) {
  return nlohmann::json::parse(text).get<Message>();
}

template Report decode(const std::string&);
template Question decode(const std::string&);
template Lease decode(const std::string&);
template Answers decode(const std::string&);

}  // namespace gradsync::detail
