#pragma once

#include <functional>
#include <string>
#include <vector>

#include "comm/rpc/envelope.hpp"

namespace gradsync::detail::remote {

/// Carries packets between workers. It never blocks. Any thread may send, and one polls.
class Wire {
 public:
  /// Gives the host memory for a tensor that is about to arrive.
  using Landing = std::function<std::shared_ptr<void>(const Description&)>;

  virtual ~Wire() = default;

  /// The parts must be filled. They are held until they have left.
  virtual void send(Packet packet) = 0;
  /// Moves things along, and returns the packets that are now whole.
  virtual std::vector<Packet> poll(const Landing& landing) = 0;
  /// Whether a packet is under way that goes faster the more often `poll` is called.
  virtual bool busy() = 0;
  /// Whether everything that was sent has left.
  virtual bool flushed() = 0;
  /// `clean` says that all that this worker has sent is known to have been received.
  virtual void close(bool clean) = 0;
};

}  // namespace gradsync::detail::remote
