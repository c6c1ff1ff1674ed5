#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/health/side_channel.hpp"

namespace gradsync::detail {

/// Small messages between any two ranks of a job, over MPI or TCP, in order for each pair. No call blocks, and a
/// message to a rank that is gone is dropped. One thread may use the links at a time.
class Links {
 public:
  static constexpr std::size_t kMostBytes = SideChannel::kMostBytes + 64;

  struct Packet {
    int from = 0;
    /// This is empty to say that the process of rank `from` has ended without a goodbye.
    std::string bytes{};
  };

  virtual ~Links() = default;

  /// `bytes` has at least two bytes.
  virtual void send(int peer, const std::shared_ptr<const std::string>& bytes) = 0;
  virtual std::vector<Packet> receive() = 0;
  /// Whether what was sent would still arrive if this process ended now.
  virtual bool flushed() = 0;

  /// Says that the end of this process is no longer a loss to the other ranks.
  virtual void say_goodbye() {}
  /// Says that a group has failed, so that a rank may be dead.
  virtual void note_failure() {}
  /// `action` is called, on any thread, if the links are about to stop working while they are still in use.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it
  virtual void before_closing(std::function<void()> /*action*/) {}
};

}  // namespace gradsync::detail
