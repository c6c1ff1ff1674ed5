#pragma once

#include <string>
#include <vector>

#include <gradsync/elastic.hpp>

#include "comm/base/deadline.hpp"

namespace gradsync::detail {

/// The state that the caller has registered with an elastic job. It travels as one string in host memory, so that a
/// rank's own copy stays whole until all of another's has arrived.
class KeptState {
 public:
  KeptState(Device device, Timeout timeout) : device_(device), timeout_(timeout) {}

  void add(BufferList buffers);
  void add(StateCallbacks callbacks);
  /// `group` provides the memory for the snapshot.
  void add_forward(BufferList buffers, const ProcessGroup& group);
  /// Returns a digest of the types and sizes of all that has been added.
  [[nodiscard]] std::uint64_t fingerprint() const { return fingerprint_; }

  /// Copies the forward state, on the current stream.
  void take_snapshot();
  void drop_snapshot() { has_snapshot_ = false; }
  /// Puts the forward state back, if there is a snapshot.
  void restore_snapshot() const;

  [[nodiscard]] std::string pack() const;
  void unpack(std::string_view packed, bool with_forward_state) const;
  /// Waits until the copies and the caller's update have ended on the device.
  void wait() const;

 private:
  struct Snapshot {
    Buffer live;
    std::shared_ptr<void> copy;
  };

  void check_and_count(const Buffer& buffer, int kind);

  Device device_;
  Timeout timeout_;
  std::vector<Buffer> buffers_;
  std::vector<StateCallbacks> callbacks_;
  std::vector<Snapshot> forward_;
  bool has_snapshot_ = false;
  std::uint64_t fingerprint_ = 0;
};

/// Collective. Returns the `bytes` of rank `root` to the ranks that `want` them, and nothing to the others.
std::string broadcast_bytes(const ProcessGroup& group, int root, std::string_view bytes, bool want);

}  // namespace gradsync::detail
