#include "comm/health/messages.hpp"

#include <nlohmann/json.hpp>

#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, message, culprits, timed_out)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Question, asker, serial, final)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lease, milliseconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, step, in_pass, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommunicatorStatus::Collective, sequence, digest, text, started)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CommunicatorStatus, issued, nearby, progress, closed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Launch, position, comm_id, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MessageCounts, sends, receives)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Status, communicators, communicators_opened, busy_with, busy_elsewhere, launches,
                                   messages, departed)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Answer, rank, question, status)

namespace {

std::string dump(const nlohmann::json& value) {
  return value.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

}  // namespace

std::string encode(Report report) {
  // These limits keep it under `SideChannel::kMostBytes`: in JSON a character takes up to 6 bytes, and a rank 11.
  report.message.resize(std::min<std::size_t>(report.message.size(), 4096));
  report.culprits.resize(std::min<std::size_t>(report.culprits.size(), 2048));
  return dump(report);
}

std::string encode(const Question& question) { return dump(question); }

std::string encode(const Lease& lease) { return dump(lease); }

std::string encode(Answer answer) {
  // The receiver reads a missing peer as zero messages, so send the counts of all peers or of none.
  constexpr std::size_t kMostPeers = 512;
  if (answer.status.messages.size() > kMostPeers) answer.status.messages = {{MessageCounts::kNotKnown, {}}};
  // Drop the details of the newest communicators until the answer fits. Only dozens of Reducers make it too long.
  auto& communicators = answer.status.communicators;
  for (auto communicator = communicators.rbegin();
       communicator != communicators.rend() && dump(answer).size() > SideChannel::kMostBytes; ++communicator) {
    communicator->second = {.issued = communicator->second.issued, .closed = communicator->second.closed};
  }
  return dump(answer);
}

template <class Message>
Message decode(const std::string& text) {
  return nlohmann::json::parse(text).get<Message>();
}

template Report decode(const std::string&);
template Question decode(const std::string&);
template Lease decode(const std::string&);
template Answer decode(const std::string&);

}  // namespace gradsync::detail
