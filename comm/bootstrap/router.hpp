#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "comm/bootstrap/links.hpp"

namespace gradsync::detail {

/// Shares one set of `Links` among a group and all groups split from it, so that a split costs no connection and no
/// polling. Thread-safe. Ranks are numbered as in the group that a call names.
///
/// A message for all is flooded: each rank passes it to its `neighbours_of` when it first sees it. So no rank talks to
/// more than about 2 log2(ranks) others, and the message gets around dead ranks. The loss of a rank is flooded among
/// all ranks, whatever their groups.
class Router {
 public:
  using GroupId = std::uint64_t;
  using Message = SideChannel::Message;

  /// The rank and size are those of the first group.
  Router(std::unique_ptr<Links> links, int rank, int size);

  /// Keeps a group's messages from now on. Messages for other groups are dropped.
  void open(GroupId id);
  /// `members` are ranks of the group `parent`, or of the links if there is none.
  void set_members(GroupId id, std::vector<int> members, std::optional<GroupId> parent);
  /// Once this rank has left all its groups, the links say goodbye, and this returns true.
  bool leave(GroupId id);
  void close(GroupId id);
  void before_closing(GroupId id, std::function<void()> action);

  /// Sends to all other ranks, and straight to those in `also`. A departure goes to the neighbours only.
  void flood(GroupId id, const Message& message, std::span<const int> also);
  void send(GroupId id, int to, const Message& message);
  std::vector<Message> receive(GroupId id);
  bool flushed();

  /// These two carry data of any size, which waits for `take_data` and never shows in `receive`.
  void send_data(GroupId id, int to, std::string_view data);
  std::optional<std::string> take_data(GroupId id, int from);
  /// Returns the text of a failure that is waiting for `receive`.
  std::optional<std::string> peek_failure(GroupId id);
  /// Returns the members that have been lost.
  std::vector<int> lost(GroupId id);

 private:
  struct Header;

  struct Group {
    /// Each member's number on the links. It is empty until `set_members`.
    std::vector<int> members{};
    std::vector<int> neighbours{};
    std::vector<Message> inbox{};
    /// The serial number of the last flooded message, by its origin and topic.
    std::map<std::pair<int, int>, std::uint64_t> newest{};
    /// By sender, the data that is complete and the data that is still arriving.
    std::map<int, std::deque<std::string>> data{};
    std::map<int, std::string> partial_data{};
    std::size_t losses_told = 0;
    bool left = false;
    std::function<void()> before_closing{};
  };

  static std::shared_ptr<const std::string> pack(const Header& header, std::string_view text);
  void pump();
  void route(Links::Packet packet);
  void note_loss(int rank);
  [[nodiscard]] std::vector<int> lost_since(const Group& group, std::size_t first) const;
  void stop_groups();

  std::mutex mutex_;
  int rank_;
  int size_;
  std::map<GroupId, Group> groups_;
  std::vector<int> lost_;
  std::uint64_t flooded_ = 0;
  Clock::time_point pumped_at_;
  /// The links come last, because they may call `stop_groups` as they are destroyed.
  std::unique_ptr<Links> links_;
};

}  // namespace gradsync::detail
