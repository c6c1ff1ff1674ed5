// The side channel over a key-value store. A store cannot notify, so ranks poll. Each topic has a key for its last
// message, each rank has a key for its last answer, and a changed value counts as a new message. After writing a
// topic's key, a rank also changes the key `<prefix>-news`, which the groups from splits share. So an idle poll
// reads only that one key, however many groups there are.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>

#include "comm/health/side_channel.hpp"

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

/// The key that says whether any of the related groups has a new message. Only their monitor thread uses this.
struct News {
  std::string key;
  Clock::duration period;
  std::optional<std::string> value{};
  Clock::time_point read_at{};
  Clock::duration latency{};
};

class StoreChannel final : public SideChannel {
 public:
  StoreChannel(Store store, std::string prefix, std::shared_ptr<News> news, int rank)
      : store_(std::move(store)), prefix_(std::move(prefix)), news_(std::move(news)), rank_(rank) {}

  void announce(const Message& message) override {
    // Also store a departure as this rank's answer, because another rank's departure may overwrite the shared key.
    if (message.topic == Topic::departure) answer(rank_, message.text);
    const std::string key = topic_key(message.topic);
    store_.set(key, seen_[key] = stamped(message.text));
    store_.set(news_->key, stamped(prefix_));
  }

  void answer(int /*to*/, const std::string& text) override { store_.set(answer_key(rank_), stamped(text)); }

  std::vector<Message> receive(std::span<const int> awaited) override {
    // Update `seen_` only after all reads succeed, so that an exception from the store loses no message.
    std::map<std::string, std::string> changes;
    read_news();
    latency_ = news_->latency;
    const auto changed = [&](const std::string& key) {
      const auto began = Clock::now();
      const auto value = store_.get(key);
      latency_ = std::max(latency_, Clock::now() - began);
      return value && *value != seen_[key] && changes.emplace(key, *value).second;
    };
    std::vector<Message> messages;
    const auto take = [&](Topic topic, const std::string& key) {
      if (changed(key)) messages.push_back({topic, changes[key].substr(changes[key].find(' ') + 1)});
    };
    if (news_->value != seen_news_) {
      for (const Topic topic : {Topic::failure, Topic::question, Topic::lease, Topic::departure}) {
        take(topic, topic_key(topic));
        if (topic == Topic::failure && !messages.empty()) return messages;
      }
    }
    for (const int rank : awaited) take(Topic::answer, answer_key(rank));
    for (auto& [key, value] : changes) seen_[key] = std::move(value);
    seen_news_ = news_->value;
    return messages;
  }

  bool flushed() override { return true; }

  [[nodiscard]] Clock::duration period() const override { return news_->period; }
  [[nodiscard]] Clock::duration latency() const override { return latency_; }

  std::unique_ptr<SideChannel> split(int color, int rank, int /*size*/, const Wait& /*wait*/) override {
    const std::string prefix = fmt::format("{}-{}.{}", prefix_, ++splits_, color);
    return color < 0 ? nullptr : std::make_unique<StoreChannel>(store_, prefix, news_, rank);
  }

 private:
  /// The groups are polled one after another, and only the first of each round reads the key.
  void read_news() {
    const auto began = Clock::now();
    if (began < news_->read_at + (news_->period / 4)) return;
    news_->value = store_.get(news_->key);
    news_->read_at = Clock::now();
    news_->latency = news_->read_at - began;
  }

  [[nodiscard]] std::string topic_key(Topic topic) const {
    static constexpr std::array kNames{"failure", "question", "answer", "lease", "departure"};
    return fmt::format("{}-{}", prefix_, kNames.at(static_cast<std::size_t>(topic)));
  }
  [[nodiscard]] std::string answer_key(int rank) const { return fmt::format("{}-answer-{}", prefix_, rank); }
  std::string stamped(const std::string& text) { return fmt::format("{}.{} {}", rank_, ++sent_, text); }

  Store store_;
  std::string prefix_;
  std::shared_ptr<News> news_;
  std::optional<std::string> seen_news_;
  int rank_;
  Clock::duration latency_{};
  std::uint64_t sent_ = 0;
  std::uint64_t splits_ = 0;
  /// The last value of each key that this rank has read.
  std::map<std::string, std::string> seen_;
};

}  // namespace

std::unique_ptr<SideChannel> make_store_channel(Store store, std::string prefix, int rank, int size) {
  // A larger group polls less often, to limit the load on the store.
  auto news = std::make_shared<News>(News{prefix + "-news", std::min<Clock::duration>(130ms + (size * 100us), 250ms)});
  return std::make_unique<StoreChannel>(std::move(store), std::move(prefix), std::move(news), rank);
}

}  // namespace gradsync::detail
