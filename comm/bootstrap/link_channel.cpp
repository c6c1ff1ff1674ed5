#include "comm/bootstrap/link_channel.hpp"

#include <fmt/core.h>

#include <numeric>
#include <sstream>

#include "comm/base/hash.hpp"
#include "comm/base/rank_tree.hpp"
#include "comm/health/messages.hpp"
#include "comm/health/verdict.hpp"

namespace gradsync::detail {

LinkChannel::LinkChannel(std::unique_ptr<Links> links, int rank, int size)
    : LinkChannel(std::make_shared<Router>(std::move(links), rank, size), 0, rank, size) {
  std::vector<int> members(static_cast<std::size_t>(size));
  std::iota(members.begin(), members.end(), 0);
  router_->set_members(id_, std::move(members), std::nullopt);
}

LinkChannel::LinkChannel(std::shared_ptr<Router> router, Router::GroupId id, int rank, int size)
    : router_(std::move(router)), id_(id), rank_(rank), size_(size) {
  router_->open(id_);
}

// A question also goes straight to the last few ranks that have not answered, in case all their neighbours have left.
void LinkChannel::announce(const Message& message) {
  router_->flood(id_, message, message.topic == Topic::question ? awaited_ : std::span<const int>());
}

std::vector<SideChannel::Message> LinkChannel::receive(std::span<const int> awaited) {
  awaited = awaited.first(std::min<std::size_t>(awaited.size(), RankTree::kFanOut));
  awaited_.assign(awaited.begin(), awaited.end());
  return router_->receive(id_);
}

std::string LinkChannel::await_data(int from, const Wait& wait) {
  std::optional<std::string> data;
  std::vector<int> lost;
  const bool in_time = wait.until([&] {
    data = router_->take_data(id_, from);
    if (data) return true;
    // At start-up there is no monitor yet to do this.
    if (const auto report = router_->peek_failure(id_)) wait.failure().adopt(decode<Report>(*report));
    wait.failure().check();
    lost = router_->lost(id_);
    return !lost.empty();
  });
  if (data) return *data;
  if (in_time) wait.fail(describe_loss(lost), lost);
  // A rank that has children may only be waiting for them.
  const bool is_leaf = RankTree(size_).children(from).empty();
  wait.time_out(fmt::format("rank {} has not heard from rank {}", rank_, from),
                is_leaf ? std::vector{from} : std::vector<int>());
}

// Each text travels as "<rank> <length> <text>".
std::vector<std::string> LinkChannel::allgather(const std::string& text, const Wait& wait) {
  const RankTree tree(size_);
  std::string table = fmt::format("{} {} {}", rank_, text.size(), text);
  for (const int child : tree.children(rank_)) table += await_data(child, wait);
  if (rank_ != 0) {
    router_->send_data(id_, tree.ancestor(rank_), table);
    table = await_data(tree.ancestor(rank_), wait);
  }
  for (const int child : tree.children(rank_)) router_->send_data(id_, child, table);

  std::vector<std::string> texts(static_cast<std::size_t>(size_));
  std::istringstream entries(table);
  for (std::size_t rank = 0, length = 0; entries >> rank >> length;) {
    texts.at(rank).resize(length);
    entries.ignore().read(texts[rank].data(), static_cast<std::streamsize>(length));
  }
  return texts;
}

void LinkChannel::give_up(const std::string& report) {
  const RankTree tree(size_);
  std::vector<int> linked = tree.children(rank_);
  if (rank_ != 0) linked.push_back(tree.ancestor(rank_));
  router_->flood(id_, {Topic::failure, report}, linked);
  leave();
}

std::unique_ptr<SideChannel> LinkChannel::split(int color, int rank, int size, const Wait& wait) {
  const Router::GroupId id = mix(id_, ++splits_, color);
  // Open the new group first, because the ranks that finish the allgather earlier may use it at once.
  std::unique_ptr<LinkChannel> part(color < 0 ? nullptr : new LinkChannel(router_, id, rank, size));
  const std::vector<std::string> places = allgather(fmt::format("{} {}", color, rank), wait);
  if (!part) return nullptr;
  const std::string same_color = fmt::format("{} ", color);
  std::vector<int> members(static_cast<std::size_t>(size));
  for (int other = 0; other < size_; ++other) {
    const std::string& place = places[static_cast<std::size_t>(other)];
    if (place.starts_with(same_color)) members.at(std::stoul(place.substr(same_color.size()))) = other;
  }
  router_->set_members(id, std::move(members), id_);
  return part;
}

}  // namespace gradsync::detail
