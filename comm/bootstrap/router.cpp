#include "comm/bootstrap/router.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "comm/base/rank_tree.hpp"

namespace gradsync::detail {

struct Router::Header {
  enum class Kind : std::uint8_t { direct, flooded, loss, data, last_data };

  GroupId group = 0;
  std::uint64_t serial = 0;
  /// The rank that began a flood, or that was lost.
  std::int32_t origin = 0;
  Kind kind = Kind::direct;
  SideChannel::Topic topic = SideChannel::Topic::answer;
  std::uint16_t unused = 0;
};

Router::Router(std::unique_ptr<Links> links, int rank, int size) : rank_(rank), size_(size), links_(std::move(links)) {
  links_->before_closing([this] { stop_groups(); });
}

std::shared_ptr<const std::string> Router::pack(const Header& header, std::string_view text) {
  auto bytes = std::make_shared<std::string>(reinterpret_cast<const char*>(&header), sizeof(header));
  bytes->append(text.substr(0, SideChannel::kMostBytes));
  return bytes;
}

void Router::open(GroupId id) {
  const std::lock_guard lock(mutex_);
  groups_.try_emplace(id);
}

void Router::set_members(GroupId id, std::vector<int> members, std::optional<GroupId> parent) {
  const std::lock_guard lock(mutex_);
  if (parent) {
    const std::vector<int>& outer = groups_.at(*parent).members;
    for (int& member : members) member = outer.at(static_cast<std::size_t>(member));
  }
  Group& group = groups_.at(id);
  const auto self = static_cast<int>(std::ranges::find(members, rank_) - members.begin());
  for (const int neighbour : neighbours_of(self, static_cast<int>(members.size())))
    group.neighbours.push_back(members[static_cast<std::size_t>(neighbour)]);
  group.members = std::move(members);
}

bool Router::leave(GroupId id) {
  const std::lock_guard lock(mutex_);
  groups_.at(id).left = true;
  const bool last = std::ranges::all_of(groups_, [](const auto& entry) { return entry.second.left; });
  if (last) links_->say_goodbye();
  return last;
}

void Router::close(GroupId id) {
  const std::lock_guard lock(mutex_);
  groups_.erase(id);
}

void Router::before_closing(GroupId id, std::function<void()> action) {
  const std::lock_guard lock(mutex_);
  groups_.at(id).before_closing = std::move(action);
}

// The actions wait for the monitor thread, which needs the mutex.
void Router::stop_groups() {
  std::unique_lock lock(mutex_);
  std::vector<std::function<void()>> actions;
  for (const auto& [id, group] : groups_) {
    if (group.before_closing) actions.push_back(group.before_closing);
  }
  lock.unlock();
  for (const auto& action : actions) action();
}

void Router::flood(GroupId id, const Message& message, std::span<const int> also) {
  const std::lock_guard lock(mutex_);
  const Group& group = groups_.at(id);
  if (message.topic == SideChannel::Topic::failure) links_->note_failure();
  const auto kind = message.topic == SideChannel::Topic::departure ? Header::Kind::direct : Header::Kind::flooded;
  const auto bytes = pack({id, ++flooded_, rank_, kind, message.topic}, message.text);
  for (const int peer : group.neighbours) links_->send(peer, bytes);
  for (const int member : also) {
    const int peer = group.members.at(static_cast<std::size_t>(member));
    if (std::ranges::count(group.neighbours, peer) == 0) links_->send(peer, bytes);
  }
}

void Router::send(GroupId id, int to, const Message& message) {
  const std::lock_guard lock(mutex_);
  links_->send(groups_.at(id).members.at(static_cast<std::size_t>(to)),
               pack({.group = id, .topic = message.topic}, message.text));
}

std::vector<Router::Message> Router::receive(GroupId id) {
  const std::lock_guard lock(mutex_);
  // The groups are polled one after another, and only the first of each round has to look at the links.
  if (Clock::now() >= pumped_at_ + std::chrono::milliseconds(2)) pump();
  Group& group = groups_.at(id);
  for (const int rank : lost_since(group, std::exchange(group.losses_told, lost_.size())))
    group.inbox.push_back({SideChannel::Topic::loss, std::to_string(rank)});
  return std::exchange(group.inbox, {});
}

bool Router::flushed() {
  const std::lock_guard lock(mutex_);
  return links_->flushed();
}

void Router::send_data(GroupId id, int to, std::string_view data) {
  const std::lock_guard lock(mutex_);
  const int peer = groups_.at(id).members.at(static_cast<std::size_t>(to));
  for (; data.size() > SideChannel::kMostBytes; data.remove_prefix(SideChannel::kMostBytes))
    links_->send(peer, pack({.group = id, .kind = Header::Kind::data}, data));
  links_->send(peer, pack({.group = id, .kind = Header::Kind::last_data}, data));
}

std::optional<std::string> Router::take_data(GroupId id, int from) {
  const std::lock_guard lock(mutex_);
  pump();
  Group& group = groups_.at(id);
  std::deque<std::string>& waiting = group.data[group.members.at(static_cast<std::size_t>(from))];
  if (waiting.empty()) return std::nullopt;
  std::string data = std::move(waiting.front());
  waiting.pop_front();
  return data;
}

std::optional<std::string> Router::peek_failure(GroupId id) {
  const std::lock_guard lock(mutex_);
  const std::vector<Message>& inbox = groups_.at(id).inbox;
  const auto found = std::ranges::find(inbox, SideChannel::Topic::failure, &Message::topic);
  return found == inbox.end() ? std::nullopt : std::optional(found->text);
}

std::vector<int> Router::lost(GroupId id) {
  const std::lock_guard lock(mutex_);
  return lost_since(groups_.at(id), 0);
}

std::vector<int> Router::lost_since(const Group& group, std::size_t first) const {
  std::vector<int> ranks;
  for (const int gone : std::span(lost_).subspan(first)) {
    if (const auto found = std::ranges::find(group.members, gone); found != group.members.end())
      ranks.push_back(static_cast<int>(found - group.members.begin()));
  }
  std::ranges::sort(ranks);
  return ranks;
}

void Router::pump() {
  for (Links::Packet& packet : links_->receive()) route(std::move(packet));
  pumped_at_ = Clock::now();
}

void Router::route(Links::Packet packet) {
  Header header;
  if (packet.bytes.empty()) return note_loss(packet.from);
  if (packet.bytes.size() < sizeof(header)) return;
  std::memcpy(&header, packet.bytes.data(), sizeof(header));
  if (header.kind == Header::Kind::loss) return note_loss(header.origin);
  if (header.topic == SideChannel::Topic::failure) links_->note_failure();
  const auto found = groups_.find(header.group);
  if (found == groups_.end()) return;
  Group& group = found->second;
  std::string text = packet.bytes.substr(sizeof(header));

  if (header.kind == Header::Kind::data || header.kind == Header::Kind::last_data) {
    std::string& partial = group.partial_data[packet.from];
    partial += text;
    if (header.kind == Header::Kind::last_data) group.data[packet.from].push_back(std::exchange(partial, {}));
    return;
  }
  if (header.kind == Header::Kind::flooded) {
    std::uint64_t& newest = group.newest[{header.origin, static_cast<int>(header.topic)}];
    if (header.origin == rank_ || header.serial <= newest) return;
    newest = header.serial;
    const auto bytes = std::make_shared<const std::string>(std::move(packet.bytes));
    const bool all_have_it = group.neighbours.size() + 1 == group.members.size();
    for (const int peer : group.neighbours) {
      if (!all_have_it && peer != packet.from) links_->send(peer, bytes);
    }
  }
  if (!group.left) group.inbox.push_back({header.topic, std::move(text)});
}

void Router::note_loss(int rank) {
  if (rank == rank_ || std::ranges::count(lost_, rank) > 0) return;
  lost_.push_back(rank);
  const auto bytes = pack({.origin = rank, .kind = Header::Kind::loss}, "");
  for (const int peer : neighbours_of(rank_, size_)) {
    if (peer != rank) links_->send(peer, bytes);
  }
}

}  // namespace gradsync::detail
