#include "comm/membership/ledger.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "comm/bootstrap/tcp/store_client.hpp"

namespace gradsync::detail {

// A member is an array and not an object, because an epoch's record has hundreds.
inline void to_json(nlohmann::json& json, const Member& member) {
  json = {member.rank, member.id, member.host, member.port, member.tag};
}
inline void from_json(const nlohmann::json& json, Member& member) {
  member = {json.at(0), json.at(1), json.at(2), json.at(3), json.at(4)};
}
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Newcomer, member, fingerprint)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Loss, member, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Note, holding, step, has_trained, leaves, failure.message, failure.culprits,
                                   failure.timed_out)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Epoch, number, state, members, losses, reason, source, step, receivers, has_trained,
                                   fingerprint, min_size, newcomers_seen, spares, failures_without_loss, throws)

namespace {

constexpr std::size_t kMostReasonBytes = 1000;

template <class Record>
std::string text_of_record(const Record& record) {
  return nlohmann::json(record).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

template <class Record>
std::optional<Record> parse_record(const std::optional<std::string>& text) {
  return text ? std::optional(nlohmann::json::parse(*text).get<Record>()) : std::nullopt;
}

std::string epoch_key(std::int64_t number) { return fmt::format("gradsync-epoch-{}", number); }
std::string note_key(std::int64_t epoch, const Member& author) { return epoch_key(epoch) + "-note-" + author.id; }
std::string newcomer_key(int index) { return fmt::format("gradsync-newcomer-{}", index); }

}  // namespace

std::string describe(const Loss& loss) {
  const int rank = loss.member.rank;
  return fmt::format("{} was lost ({})", rank < 0 ? "a newcomer" : fmt::format("rank {}", rank), loss.reason);
}

const Member* Epoch::find(const std::string& id) const {
  const auto found = std::ranges::find(members, id, &Member::id);
  return found == members.end() ? nullptr : &*found;
}

Ledger Ledger::on_server(const StoreServerOptions& server) {
  const Context context = Context::make(0, server.size, {}, std::chrono::seconds(5), {.log_level = LogLevel::off});
  return Ledger(tcp::connect_to_store({server.host, server.port}, tcp::ServedBy::launcher,
                                      {server.size, "", server.token}, context));
}

std::optional<Epoch> Ledger::epoch(std::int64_t number) const {
  return parse_record<Epoch>(store_.get(epoch_key(number)));
}

Epoch Ledger::propose(const Epoch& proposal) const {
  return nlohmann::json::parse(store_.set_if_absent(epoch_key(proposal.number), text_of_record(proposal)));
}

std::optional<Note> Ledger::note(std::int64_t epoch, const Member& author) const {
  return parse_record<Note>(store_.get(note_key(epoch, author)));
}

void Ledger::write_note(std::int64_t epoch, const Member& author, Note note) const {
  note.failure.message.resize(std::min(note.failure.message.size(), kMostReasonBytes));
  store_.set(note_key(epoch, author), text_of_record(note));
}

std::optional<Newcomer> Ledger::newcomer(int index) const {
  return parse_record<Newcomer>(store_.get(newcomer_key(index)));
}

void Ledger::register_newcomer(const Newcomer& newcomer, int first) const {
  const std::string text = text_of_record(newcomer);
  while (store_.set_if_absent(newcomer_key(first), text) != text) ++first;
}

Store Ledger::store_for(std::int64_t epoch) const {
  const std::string prefix = epoch_key(epoch) + "-";
  return {
      .set = [prefix, set = store_.set](const std::string& key, const std::string& value) { set(prefix + key, value); },
      .get = [prefix, get = store_.get](const std::string& key) { return get(prefix + key); }};
}

}  // namespace gradsync::detail
