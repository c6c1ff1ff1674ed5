#include "comm/health/relay.hpp"

#include <algorithm>
#include <utility>

#include "comm/base/rank_tree.hpp"

namespace gradsync::detail {
namespace {

/// A relay stops listening this long after it last heard the question, because the asker may have ended its inquiry.
constexpr std::chrono::seconds kRelayPatience{3};

bool same_question(const Question& a, const Question& b) { return a.asker == b.asker && a.serial == b.serial; }

}  // namespace

std::vector<int> answer_sources(const Question& question, int self, int size, const std::function<bool(int)>& missing) {
  const RankTree tree(size, question.asker);
  std::set<int> sources;
  for (int rank : tree.descendants(self)) {
    if (!missing(rank)) continue;
    while (rank != question.asker && tree.ancestor(rank, question.hops) != self)
      rank = tree.ancestor(rank, question.hops);
    if (rank != question.asker) sources.insert(rank);
  }
  return {sources.begin(), sources.end()};
}

void Relay::hear(const Question& question, const std::function<Status()>& own_status,
                 const std::map<int, Status>& departed, Clock::time_point now) {
  const Question previous = std::exchange(question_, question);
  heard_at_ = now;
  if (same_question(question, previous)) {
    // What the asker has received makes room for statuses that did not fit into the last message.
    std::size_t dropped = 0;
    for (Answers::Group& group : groups_)
      dropped += std::erase_if(group.ranks, [&](int rank) { return !question.is_missing(rank); });
    std::erase_if(groups_, [](const Answers::Group& group) { return group.ranks.empty(); });
    changed_ = changed_ || dropped > 0 || question.hops != previous.hops;
    return;
  }
  known_.clear();
  groups_.clear();
  add(own_status(), {self_});
  for (const auto& [rank, status] : departed) add(status, {rank});
  for (const Answers& answers : std::exchange(early_, {})) merge(answers);
}

void Relay::merge(const Answers& answers) {
  if (same_question(answers.question, question_) || answers.is_departure()) {
    for (const Answers::Group& group : answers.groups) add(group.status, group.ranks);
    return;
  }
  early_.push_back(answers);
  if (early_.size() > std::size_t{4} * RankTree::kFanOut) early_.pop_front();
}

void Relay::add(Status status, const std::vector<int>& ranks) {
  if (question_.serial == 0) return;
  // Only the messages exchanged with the asker matter to it, and without the others most statuses are equal.
  std::erase_if(status.messages, [&](const auto& counts) {
    return counts.first != question_.asker && counts.first != MessageCounts::kNotKnown;
  });
  std::vector<int> fresh;
  std::ranges::copy_if(ranks, std::back_inserter(fresh),
                       [&](int rank) { return question_.is_missing(rank) && known_.insert(rank).second; });
  if (fresh.empty()) return;
  auto group = std::ranges::find(groups_, status, &Answers::Group::status);
  if (group == groups_.end()) group = groups_.insert(group, {std::move(status)});
  group->ranks.insert(group->ranks.end(), fresh.begin(), fresh.end());
  changed_ = true;
}

std::vector<int> Relay::awaited(Clock::time_point now) const {
  if (question_.serial == 0 || now > heard_at_ + kRelayPatience) return {};
  return answer_sources(question_, self_, size_,
                        [&](int rank) { return question_.is_missing(rank) && !known_.contains(rank); });
}

std::optional<Relay::Outgoing> Relay::due() const {
  if (!changed_ || groups_.empty()) return std::nullopt;
  Outgoing outgoing{.to = RankTree(size_, question_.asker).ancestor(self_, question_.hops)};
  outgoing.answers.question = {question_.asker, question_.serial, question_.final};
  outgoing.answers.groups = groups_;
  return outgoing;
}

}  // namespace gradsync::detail
