// A store cannot notify, so each rank polls one key for failures and one for questions, and answers under a key of its
// own. A value counts as a message when it has changed.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <map>

#include "comm/diagnosis/side_channel.hpp"

namespace gradsync::detail {
namespace {

using namespace std::chrono_literals;

class StoreChannel final : public SideChannel {
 public:
  StoreChannel(Store store, std::string prefix, int rank, int size)
      : store_(std::move(store)), prefix_(std::move(prefix)), rank_(rank), size_(size) {}

  void announce(const Message& message) override {
    if (message.topic == Topic::question) {
      unanswered_.clear();
      for (int rank = 0; rank < size_; ++rank) {
        if (rank != rank_) unanswered_[rank] = store_.get(answer_key(rank)).value_or("");
      }
    }
    store_.set(key(message.topic), seen(message.topic) = stamped(message.text));
  }

  void answer(int /*asker*/, const std::string& text) override { store_.set(answer_key(rank_), stamped(text)); }

  std::vector<Message> receive(bool expected) override {
    std::vector<Message> messages;
    const auto take_if_changed = [&](Topic topic, const std::string& key, std::string& last) {
      const std::string value = store_.get(key).value_or(last);
      if (value == last) return false;
      last = value;
      messages.push_back({topic, value.substr(value.find(' ') + 1)});
      return true;
    };
    for (const Topic topic : {Topic::failure, Topic::question}) take_if_changed(topic, key(topic), seen(topic));
    for (auto entry = unanswered_.begin(); expected && entry != unanswered_.end();) {
      const bool answered = take_if_changed(Topic::answer, answer_key(entry->first), entry->second);
      entry = answered ? unanswered_.erase(entry) : std::next(entry);
    }
    return messages;
  }

  bool flushed() override { return true; }

  // Slower in a large group, for the sake of the store.
  [[nodiscard]] Clock::duration period() const override {
    return std::min<Clock::duration>(40ms + (size_ * 200us), 250ms);
  }

  std::unique_ptr<SideChannel> split(int color, int rank, int size, const Wait& /*wait*/) override {
    const std::string prefix = fmt::format("{}-{}.{}", prefix_, ++splits_, color);
    return color < 0 ? nullptr : make_store_channel(store_, prefix, rank, size);
  }

 private:
  [[nodiscard]] std::string key(Topic topic) const {
    return prefix_ + (topic == Topic::failure ? "-failure" : "-question");
  }
  [[nodiscard]] std::string answer_key(int rank) const { return fmt::format("{}-answer-{}", prefix_, rank); }
  std::string& seen(Topic topic) { return seen_.at(static_cast<std::size_t>(topic)); }
  std::string stamped(const std::string& text) { return fmt::format("{}.{} {}", rank_, ++sent_, text); }

  Store store_;
  std::string prefix_;
  int rank_;
  int size_;
  std::uint64_t sent_ = 0;
  std::uint64_t splits_ = 0;
  std::array<std::string, 2> seen_;
  /// What each rank's key held when the question was put.
  std::map<int, std::string> unanswered_;
};

}  // namespace

std::unique_ptr<SideChannel> make_store_channel(Store store, std::string prefix, int rank, int size) {
  return std::make_unique<StoreChannel>(std::move(store), std::move(prefix), rank, size);
}

}  // namespace gradsync::detail
