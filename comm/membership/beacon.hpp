#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "comm/bootstrap/tcp/event_loop.hpp"
#include "comm/membership/ledger.hpp"

namespace gradsync::detail {

enum class Presence : std::uint8_t { unknown, alive, ended, silent };

/// A port on which a process of an elastic job answers for as long as it lives, whatever its main thread is doing.
///
/// It serves two ends. A *probe* shows whether another process is alive, has ended or is silent. And the members of an
/// epoch are linked in a *ring*, from before their group exists: when one dies or is done with the epoch, its links
/// close, and each member in turn fails its group and closes its own. An idle ring sends nothing.
class Beacon {
 public:
  /// Listens on a free port of `host`.
  Beacon(const std::string& host, std::string id);

  [[nodiscard]] int port() const { return loop_.port(); }

  /// Returns what is known of the process, and asks it again now and then. It does not block. A process that takes
  /// longer than `patience` to answer is silent.
  Presence probe(const Member& member, Clock::duration patience);
  void end_probes();

  /// Joins the ring of `epoch` as `rank`. `failure` is that of the group, which may not exist yet.
  void join_ring(const Epoch& epoch, int rank, std::shared_ptr<Failure> failure);
  /// Breaks the ring. The other members fail with `report`, or without one just see this process go.
  void leave_ring(const std::optional<Report>& report);
  /// When the ring that this process joined last has broken.
  [[nodiscard]] Clock::time_point broken_at() const;

 private:
  using Id = tcp::EventLoop::Id;

  struct Probe {
    Id connection = 0;
    Presence presence = Presence::unknown;
    Clock::time_point asked_at{};
    bool is_answered = false;
  };

  struct Link {
    std::int64_t epoch = 0;
    int peer = 0;
  };

  void on_frame(Id id, const std::string& frame);
  void on_close(Id id, int error);
  /// Passes `last_word` on along the ring. Returns the failure that must adopt it, if this process has joined.
  std::shared_ptr<Failure> break_ring(std::int64_t epoch, const std::string& last_word);

  std::string id_;
  mutable std::mutex mutex_;
  std::map<Id, std::string> probed_;
  std::map<std::string, Probe> probes_;
  std::map<Id, Link> links_;
  std::int64_t joined_epoch_ = 0;
  std::shared_ptr<Failure> failure_;
  /// The last epoch whose ring is known to be broken, and why. The last word is an encoded `Report`, or empty.
  std::int64_t broken_epoch_ = 0;
  std::string last_word_;
  Clock::time_point broken_at_;
  /// This comes last, because its thread uses all of the above.
  tcp::EventLoop loop_;
};

}  // namespace gradsync::detail
