#include "comm/bootstrap/tcp/mesh.hpp"

#include <charconv>
#include <utility>

#include "comm/bootstrap/tcp/secret.hpp"

namespace gradsync::detail::tcp {
namespace {

// These frames are shorter than any packet.
constexpr const char* kWelcome = "w";
constexpr const char* kGoodbye = "g";

}  // namespace

Mesh::Mesh(const std::string& host, int rank, int size, std::string secret)
    : rank_(rank),
      secret_(std::move(secret)),
      peers_(static_cast<std::size_t>(size)),
      loop_({host, 0}, {.frame_bytes = kMostBytes, .queued_bytes = std::size_t{256} << 20},
            {.accepted = [](EventLoop::Id) {},
             .received = [this](EventLoop::Id id, std::string frame) { received(id, std::move(frame)); },
             .closed = [this](EventLoop::Id id, int error) { closed(id, error); }}) {
  loop_.start();
}

Mesh::~Mesh() {
  std::ignore = poll_until(Clock::now() + std::chrono::milliseconds(500), [&] { return loop_.flushed(); });
}

void Mesh::set_address(int peer, Address address) {
  const std::lock_guard lock(mutex_);
  peers_.at(static_cast<std::size_t>(peer)).address = std::move(address);
}

std::optional<EventLoop::Id> Mesh::link_to(int peer) {
  Peer& other = peers_.at(static_cast<std::size_t>(peer));
  if (other.sending || !other.address) return other.sending;
  const EventLoop::Id id = loop_.connect(*other.address);
  links_[id] = {peer};
  loop_.send(id, fmt::format("{} {}", secret_, rank_));
  if (leaving_) loop_.send(id, kGoodbye);
  return other.sending = id;
}

void Mesh::connect(int peer) {
  const std::lock_guard lock(mutex_);
  link_to(peer);
}

std::optional<int> Mesh::connect_status(int peer) {
  const std::lock_guard lock(mutex_);
  return peers_.at(static_cast<std::size_t>(peer)).connect_status;
}

void Mesh::send(int peer, const std::shared_ptr<const std::string>& bytes) {
  const std::lock_guard lock(mutex_);
  if (const auto id = link_to(peer)) loop_.send(*id, bytes);
}

std::vector<Links::Packet> Mesh::receive() {
  const std::lock_guard lock(mutex_);
  return std::exchange(inbox_, {});
}

void Mesh::say_goodbye() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(leaving_, true)) return;
  for (const auto& [id, link] : links_) loop_.send(id, kGoodbye);
}

void Mesh::greeted(EventLoop::Id id, std::string_view greeting) {
  int peer = -1;
  if (greeting.size() > secret_.size() && is_secret(greeting.substr(0, secret_.size()), secret_))
    std::from_chars(&greeting[secret_.size()] + 1, std::to_address(greeting.end()), peer);
  if (peer < 0 || peer >= std::ssize(peers_)) return loop_.hang_up(id);
  loop_.admit(id);
  links_[id] = {peer, true};
  Peer& other = peers_[static_cast<std::size_t>(peer)];
  other.sending = other.sending.value_or(id);
  other.connect_status = 0;
  // The goodbye comes first, because a peer that had only the welcome when this process ends would report it as dead.
  if (leaving_) loop_.send(id, kGoodbye);
  loop_.send(id, kWelcome);
}

void Mesh::received(EventLoop::Id id, std::string frame) {
  const std::lock_guard lock(mutex_);
  const auto found = links_.find(id);
  if (found == links_.end()) return greeted(id, frame);
  Link& link = found->second;
  Peer& other = peers_[static_cast<std::size_t>(link.peer)];
  if (frame == kWelcome) {
    link.welcomed = true;
    other.connect_status = 0;
  } else if (frame == kGoodbye) {
    other.said_goodbye = true;
  } else if (!frame.empty()) {
    inbox_.push_back({link.peer, std::move(frame)});
  }
}

void Mesh::closed(EventLoop::Id id, int error) {
  const std::lock_guard lock(mutex_);
  const auto gone = links_.extract(id);
  if (!gone) return;
  const Link& link = gone.mapped();
  Peer& other = peers_[static_cast<std::size_t>(link.peer)];
  if (link.welcomed) {
    if (!other.said_goodbye) inbox_.push_back({link.peer, ""});
    return;
  }
  // The next message tries again.
  other.sending.reset();
  other.connect_status = other.connect_status.value_or(error == 0 ? ECONNRESET : error);
}

}  // namespace gradsync::detail::tcp
