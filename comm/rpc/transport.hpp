#pragma once

#include <functional>
#include <vector>

#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// Carries packets between workers, in order for each pair. Any thread may send, and one polls.
class Transport {
 public:
  /// Gives the host memory for a tensor that is about to arrive. If it throws, that packet is discarded.
  using Allocate = std::function<std::shared_ptr<void>(const TensorInfo&)>;

  virtual ~Transport() = default;

  /// Holds the packet until it has left, or drops it if either end has closed. It never blocks.
  virtual void send(Packet packet) = 0;
  /// Moves things along, and returns the packets that are now whole. It never blocks.
  virtual std::vector<Packet> poll(const Allocate& allocate) = 0;
  /// Whether a packet is under way that goes faster the more often `poll` is called.
  virtual bool busy() = 0;
  /// Completes the transfers that are under way in both directions, for `kGrace` at most.
  virtual void close() noexcept = 0;
};

}  // namespace gradsync::detail::remote
