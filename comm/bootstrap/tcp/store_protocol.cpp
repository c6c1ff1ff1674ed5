#include "comm/bootstrap/tcp/store_protocol.hpp"

#include <charconv>
#include <optional>

#include "comm/base/hash.hpp"
#include "comm/bootstrap/tcp/secret.hpp"

namespace gradsync::detail::tcp {
namespace {

std::string_view take_word(std::string_view& text) {
  const std::string_view word = text.substr(0, text.find(' '));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word;
}

std::optional<int> take_number(std::string_view& text) {
  const std::string_view word = take_word(text);
  const char* last = std::to_address(word.end());
  int number = 0;
  const auto [end, error] = std::from_chars(std::to_address(word.begin()), last, number);
  return error == std::errc() && end == last && number >= 0 ? std::optional(number) : std::nullopt;
}

StoreProtocol::Reply refusal(const std::string& reason) { return {"no " + reason, false}; }

}  // namespace

std::string Job::label() const { return fmt::format("{:x}", mix(hash_text(name), token.empty())); }

StoreProtocol::StoreProtocol(Job job)
    : job_(std::move(job)), secret_(job_.token.empty() ? make_secret() : job_.token) {}

StoreProtocol::Reply StoreProtocol::answer(Client client, std::string_view request) {
  const std::string_view verb = take_word(request);
  if (!clients_.contains(client)) return verb == "join" ? join(client, request) : refusal("the client has not joined");
  if (verb == "set") return set(request);
  if (verb == "put") {
    const std::string_view key = request.substr(0, request.find(' '));
    if (Reply reply = values_.contains(key) ? Reply() : set(request); !reply.welcome) return reply;
    request = key;
  } else if (verb != "get") {
    return refusal("the request is malformed");
  }
  const auto found = values_.find(request);
  return {found == values_.end() ? "none" : "ok " + found->second};
}

StoreProtocol::Reply StoreProtocol::join(Client client, std::string_view request) {
  const auto rank = take_number(request);
  const auto size = take_number(request);
  const std::string_view label = take_word(request);
  if (!rank || !size || *rank >= *size) return refusal("the request is malformed");
  const bool has_secret = is_secret(request, secret_);
  if (!job_.token.empty() && !has_secret)
    return refusal("another job is using that port, or this rank lacks the job's GRADSYNC_TOKEN");
  if (label != job_.label())
    return refusal("another job is using that port, or only some of the ranks have a GRADSYNC_TOKEN");
  if (*size != job_.size) {
    return refusal(fmt::format("another job is using that port, or the world sizes differ: it is {} there and {} here",
                               job_.size, *size));
  }
  if (!taken_.try_emplace(*rank, client).second && !has_secret)
    return refusal(fmt::format("another job is using that port, or rank {} was started twice", *rank));
  clients_[client] = *rank;
  return {"ok " + secret_};
}

StoreProtocol::Reply StoreProtocol::set(std::string_view request) {
  // An entry counts for more than its text, so that many small ones are bounded too.
  constexpr std::size_t kEntryBytes = 128;
  // Each recovery of an elastic job adds under 1 KiB for each rank.
  const std::size_t room_bytes = (std::size_t{16} << 20) + (static_cast<std::size_t>(job_.size) << 19);
  const std::string_view key = take_word(request);
  if (key.empty() || key.size() > kMostKeyBytes || request.size() > kMostValueBytes)
    return refusal("the key or the value is too long, or the key is empty");
  const auto old = values_.find(key);
  const std::size_t after = old == values_.end() ? stored_bytes_ + kEntryBytes + key.size() + request.size()
                                                 : stored_bytes_ - old->second.size() + request.size();
  if (after > room_bytes) return refusal("the store is full");
  stored_bytes_ = after;
  values_.insert_or_assign(std::string(key), std::string(request));
  return {"ok"};
}

void StoreProtocol::disconnect(Client client) {
  const auto joined = clients_.extract(client);
  if (!joined || std::ssize(taken_) == job_.size) return;
  if (const auto holder = taken_.find(joined.mapped()); holder != taken_.end() && holder->second == client)
    taken_.erase(holder);
}

}  // namespace gradsync::detail::tcp
