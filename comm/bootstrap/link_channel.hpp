#pragma once

#include <memory>
#include <string>
#include <vector>

#include "comm/bootstrap/router.hpp"

namespace gradsync::detail {

/// One group's side channel over `Links`.
class LinkChannel final : public SideChannel {
 public:
  /// Makes the channel of all ranks of `links`.
  LinkChannel(std::unique_ptr<Links> links, int rank, int size);
  ~LinkChannel() override { router_->close(id_); }
  LinkChannel(const LinkChannel&) = delete;
  LinkChannel& operator=(const LinkChannel&) = delete;

  /// Collective, and not for the monitor thread. Returns every rank's `text`, by rank. The texts go up a `RankTree` and
  /// all of them come down again, so a rank needs a link only to its parent and its children.
  std::vector<std::string> allgather(const std::string& text, const Wait& wait);
  /// Announces a failure and leaves. This is for start-up, when only the links of that tree may exist.
  void give_up(const std::string& report);

  void announce(const Message& message) override;
  void answer(int to, const std::string& text) override { router_->send(id_, to, {Topic::answer, text}); }
  std::vector<Message> receive(std::span<const int> awaited) override;
  bool leave() override { return router_->leave(id_); }
  bool flushed() override { return router_->flushed(); }
  [[nodiscard]] Clock::duration period() const override { return std::chrono::milliseconds(20); }
  void before_closing(std::function<void()> action) override { router_->before_closing(id_, std::move(action)); }
  std::unique_ptr<SideChannel> split(int color, int rank, int size, const Wait& wait) override;

 private:
  LinkChannel(std::shared_ptr<Router> router, Router::GroupId id, int rank, int size);

  std::string await_data(int from, const Wait& wait);

  std::shared_ptr<Router> router_;
  Router::GroupId id_;
  int rank_;
  int size_;
  std::uint64_t splits_ = 0;
  /// The first few ranks whose answers are missing.
  std::vector<int> awaited_;
};

}  // namespace gradsync::detail
