// A caller's first frame is "probe ID", which is answered by "here" and may be repeated, or "ring ID EPOCH RANK". ID is
// the callee's. The last frame on a link is "bye " and the last word.
#include "comm/membership/beacon.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <sstream>

#include "comm/bootstrap/tcp/secret.hpp"
#include "comm/health/messages.hpp"
#include "comm/health/verdict.hpp"

namespace gradsync::detail {
namespace {

constexpr std::string_view kBye = "bye ";
constexpr std::size_t kMostLastWordBytes = std::size_t{64} << 10;

}  // namespace

Beacon::Beacon(const std::string& host, std::string id)
    : id_(std::move(id)),
      loop_({host, 0}, {.frame_bytes = kMostLastWordBytes, .queued_bytes = 2 * kMostLastWordBytes},
            {.accepted = [](Id /*id*/) {},
             .received = [this](Id from, const std::string& frame) { on_frame(from, frame); },
             .closed = [this](Id from, int error) { on_close(from, error); }}) {
  loop_.start();
}

Presence Beacon::probe(const Member& member, Clock::duration patience) {
  if (member.id == id_) return Presence::alive;
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = probes_.try_emplace(member.id);
  Probe& probe = entry->second;
  if (is_new) {
    probe.connection = loop_.connect({member.host, member.port});
    probed_[probe.connection] = member.id;
  }
  if (probe.presence > Presence::alive) return probe.presence;
  if (is_new || (probe.is_answered && Clock::now() - probe.asked_at > patience / 8)) {
    loop_.send(probe.connection, "probe " + member.id);
    probe.asked_at = Clock::now();
    probe.is_answered = false;
  }
  return Clock::now() - probe.asked_at > patience ? Presence::silent : probe.presence;
}

void Beacon::end_probes() {
  const std::lock_guard lock(mutex_);
  for (const auto& [id, member] : probed_) loop_.hang_up(id);
  probed_.clear();
  probes_.clear();
}

void Beacon::join_ring(const Epoch& epoch, int rank, std::shared_ptr<Failure> failure) {
  std::unique_lock lock(mutex_);
  joined_epoch_ = epoch.number;
  if (broken_epoch_ >= epoch.number) {
    const std::string last_word = last_word_;
    lock.unlock();
    return failure->adopt(last_word.empty() ? Report{"the job has ended"} : decode<Report>(last_word));
  }
  failure_ = std::move(failure);
  if (epoch.members.size() == 1) return;
  const Member& successor = epoch.members[static_cast<std::size_t>(rank + 1) % epoch.members.size()];
  const Id id = loop_.connect({successor.host, successor.port});
  links_[id] = {epoch.number, successor.rank};
  loop_.send(id, fmt::format("ring {} {} {}", successor.id, epoch.number, rank));
}

void Beacon::leave_ring(const std::optional<Report>& report) {
  {
    const std::lock_guard lock(mutex_);
    break_ring(joined_epoch_, report ? encode(*report) : "");
    failure_.reset();
  }
  std::ignore = poll_until(Clock::now() + std::chrono::milliseconds(20), [&] { return loop_.flushed(); });
}

Clock::time_point Beacon::broken_at() const {
  const std::lock_guard lock(mutex_);
  return broken_at_;
}

std::shared_ptr<Failure> Beacon::break_ring(std::int64_t epoch, const std::string& last_word) {
  if (epoch <= broken_epoch_) return nullptr;
  broken_epoch_ = epoch;
  last_word_ = last_word;
  broken_at_ = Clock::now();
  std::erase_if(links_, [&](const auto& entry) {
    if (entry.second.epoch > epoch) return false;
    loop_.send(entry.first, std::string(kBye) + last_word);
    loop_.hang_up(entry.first);
    return true;
  });
  return last_word.empty() ? nullptr : std::move(failure_);
}

void Beacon::on_frame(Id id, const std::string& frame) {
  std::unique_lock lock(mutex_);
  if (const auto member = probed_.find(id); member != probed_.end()) {
    Probe& probe = probes_[member->second];
    probe.presence = frame == "here" ? Presence::alive : Presence::ended;
    probe.is_answered = true;
    return;
  }
  if (const auto link = links_.find(id); link != links_.end() && frame.starts_with(kBye)) {
    const std::string last_word = frame.substr(kBye.size());
    const auto failure = break_ring(link->second.epoch, last_word);
    lock.unlock();
    if (failure) failure->adopt(decode<Report>(last_word));
    return;
  }
  std::string verb;
  std::string callee;
  Link link;
  std::istringstream(frame) >> verb >> callee >> link.epoch >> link.peer;
  if (!tcp::is_secret(callee, id_)) return loop_.hang_up(id);
  loop_.admit(id);
  if (verb == "probe") return loop_.send(id, "here");
  if (link.epoch > broken_epoch_) {
    links_[id] = link;
    return;
  }
  loop_.send(id, std::string(kBye) + last_word_);
  loop_.hang_up(id);
}

void Beacon::on_close(Id id, int error) {
  // Only the other host's kernel can say that a process has ended. Any other error may be the network's.
  const bool has_ended = error == 0 || error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
  std::unique_lock lock(mutex_);
  if (const auto member = probed_.extract(id))
    probes_[member.mapped()].presence = has_ended ? Presence::ended : Presence::silent;
  const auto link = links_.extract(id);
  if (!link) return;
  const std::vector peer{link.mapped().peer};
  const Report report{has_ended ? describe_loss(peer) : fmt::format("rank {} cannot be reached", peer[0]), peer};
  const auto failure = break_ring(link.mapped().epoch, encode(report));
  lock.unlock();
  if (failure) failure->adopt(report);
}

}  // namespace gradsync::detail
