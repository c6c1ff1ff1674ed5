#pragma once

#include <functional>
#include <vector>

#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// Carries packets between workers, in order for each pair. Any thread may send, and one polls.
class Transport {
 public:
  /// Allocates host memory for an incoming tensor. If it throws, the payloads of that packet are discarded.
  using Allocate = std::function<std::shared_ptr<void>(const TensorInfo&)>;

  virtual ~Transport() = default;

  /// Keeps the packet until it has been sent, or drops it if either worker has closed. It never blocks.
  virtual void send(Packet packet) = 0;
  /// Makes progress on sends and receives, and returns the packets that have fully arrived. It never blocks.
  virtual std::vector<Packet> poll(const Allocate& allocate) = 0;
  /// Whether a transfer is in progress, so that the progress thread should keep polling instead of sleeping.
  virtual bool busy() = 0;
  /// Completes the transfers that are under way in both directions, for `kGrace` at most.
  virtual void close() noexcept = 0;
};

}  // namespace gradsync::detail::remote
