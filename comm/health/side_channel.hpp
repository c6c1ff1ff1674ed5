#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <gradsync/store.hpp>

#include "comm/health/failure.hpp"

namespace gradsync::detail {

/// Carries control messages between a group's ranks, over MPI, TCP or a store, and works even if the collectives
/// hang. A healthy step sends nothing on it. Only the monitor thread uses it, except for `split`.
class SideChannel {
 public:
  /// A `loss` comes from the channel itself. Its text is the number of a rank whose process has ended without leaving.
  enum class Topic : std::uint8_t { failure, question, answer, lease, departure, loss };

  struct Message {
    Topic topic;
    /// The text is ASCII, and no longer than `kMostBytes`.
    std::string text;
  };

  static constexpr std::size_t kMostBytes = std::size_t{64} << 10;

  virtual ~SideChannel() = default;

  /// Sends to all other ranks. If several messages on one topic are sent at about the same time, only the last has to
  /// arrive. A departure has to reach only some ranks, which pass it on with their answers.
  virtual void announce(const Message& message) = 0;
  virtual void answer(int to, const std::string& text) = 0;
  /// Returns new messages. It may omit answers from ranks not in `awaited`, and include answers to others' questions.
  virtual std::vector<Message> receive(std::span<const int> awaited) = 0;
  /// Says that this rank is done with the group, so that the end of its process is no loss to it. Returns false if
  /// a related group goes on, and so will deliver what has been sent.
  virtual bool leave() { return true; }
  /// Whether what was sent would still arrive if this process ended now.
  virtual bool flushed() = 0;
  /// How often `receive` should be called.
  [[nodiscard]] virtual Clock::duration period() const = 0;
  /// The longest that the last `receive` waited for one reply from a server.
  [[nodiscard]] virtual Clock::duration latency() const { return {}; }

  /// `action` is called, on any thread, if the channel is about to stop working while it is still in use.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it
  virtual void before_closing(std::function<void()> /*action*/) {}

  /// All ranks call this. Returns the channel of the new group with this `color`, or null if `color` is negative.
  virtual std::unique_ptr<SideChannel> split(int color, int rank, int size, const Wait& wait) = 0;
};

/// Makes a side channel that uses the store's keys that begin with `prefix`.
std::unique_ptr<SideChannel> make_store_channel(Store store, std::string prefix, int rank, int size);

}  // namespace gradsync::detail
