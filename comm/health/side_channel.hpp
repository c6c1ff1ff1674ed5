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

/// A way between a group's ranks that does not depend on its collectives. A healthy step sends nothing on it.
/// One thread uses it, except for `split`.
class SideChannel {
 public:
  enum class Topic : std::uint8_t { failure, question, answer, lease, departure };

  struct Message {
    Topic topic;
    /// ASCII, and no longer than `kMostBytes`.
    std::string text;
  };

  static constexpr std::size_t kMostBytes = std::size_t{64} << 10;

  virtual ~SideChannel() = default;

  /// To all other ranks. Of several on one topic at about the same time, only the last need arrive. A departure need
  /// reach only the nearest ranks, and any that asks a question later.
  virtual void announce(const Message& message) = 0;
  virtual void answer(int asker, const std::string& text) = 0;
  /// What has arrived. Answers need arrive only from the `awaited` ranks, and may be to anybody's question.
  virtual std::vector<Message> receive(std::span<const int> awaited) = 0;
  /// Whether what was sent would still arrive if this process ended now.
  virtual bool flushed() = 0;
  /// How often `receive` should be called.
  [[nodiscard]] virtual Clock::duration period() const = 0;
  /// The longest that the last `receive` waited for one reply from a server.
  [[nodiscard]] virtual Clock::duration latency() const { return {}; }

  /// `action` is called, on any thread, if the channel is about to stop working while it is still in use.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it
  virtual void before_closing(std::function<void()> /*action*/) {}

  /// Collective. The channel of the part with this colour, in which this is `rank` of `size`. Null for a negative
  /// colour.
  virtual std::unique_ptr<SideChannel> split(int color, int rank, int size, const Wait& wait) = 0;
};

/// Over keys that begin with `prefix`.
std::unique_ptr<SideChannel> make_store_channel(Store store, std::string prefix, int rank, int size);

}  // namespace gradsync::detail
