#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/mpi/before_finalize.hpp"
#include "comm/group/operation.hpp"

namespace gradsync::detail::mpi {

/// Which ranks can share memory.
struct Hosts {
  /// The ranks of each host in ascending order, and the hosts in the order of their first ranks.
  std::vector<std::vector<int>> members;
  /// This rank is `members[host][member]`.
  std::size_t host = 0;
  std::size_t member = 0;

  [[nodiscard]] const std::vector<int>& here() const { return members[host]; }
};

/// Messages on a communicator of the group's own.
///
/// Everything is built from MPI_Isend and MPI_Irecv. MPI's blocking collectives cannot time out; its non-blocking ones
/// cannot be cancelled, report errors to MPI_COMM_WORLD's fatal handler, and allocate a copy of the data.
class Transport {
 public:
  /// Collective over `parent`. Null for a negative colour.
  static std::unique_ptr<Transport> split(MPI_Comm parent, int color, int key, const std::string& host_id,
                                          const Wait& wait);
  ~Transport();
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  [[nodiscard]] MPI_Comm communicator() const { return communicator_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Hosts& hosts() const { return hosts_; }
  /// Treats every rank as a host of its own from now on. All ranks do so together.
  void separate_hosts();

  /// Says what the messages from now on belong to. They pair only with messages of the same digest, so that unlike
  /// operations never exchange data.
  void set_purpose(std::uint64_t digest) { purpose_ = digest; }
  [[nodiscard]] std::uint64_t purpose() const { return purpose_; }

  /// Start a message. In an exchange, send first: otherwise the peer starts on its data before it has heard of ours,
  /// its go-ahead queues behind that data, and the two directions of a TCP link take turns.
  void send(const void* data, std::size_t size_bytes, int peer);
  void recv(void* data, std::size_t size_bytes, int peer);
  /// Waits for all messages that were started.
  void complete(const Wait& wait);

  /// The largest `value` of all ranks. It is a barrier too.
  std::uint64_t agree_on_max(std::uint64_t value, const Wait& wait);
  /// The `value` of the first rank of this host.
  std::uint64_t broadcast_on_host(std::uint64_t value, const Wait& wait);

  /// After a failure: cancels the receives, and returns whether no message is left that may touch memory.
  bool abandon() noexcept;

 private:
  struct Message {
    int peer;
    int size_bytes;
    bool incoming;
  };

  Transport() = default;
  [[nodiscard]] int tag() const { return static_cast<int>(purpose_ % tags_); }
  void find_hosts(const std::string& host_id);
  void check_statuses(int outcome, const Wait& wait) const;
  std::vector<int> unfinished_peers();

  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  Hosts hosts_;
  std::uint64_t purpose_ = 0;
  std::uint64_t tags_ = 0;
  bool abandoned_ = false;
  bool released_ = false;
  /// Messages sent, less messages received.
  std::int64_t balance_ = 0;
  std::vector<Message> messages_;
  std::vector<MPI_Request> requests_;
  std::vector<MPI_Status> statuses_;
  // Members, because MPI may touch them after a failed wait has returned.
  std::uint64_t own_value_ = 0;
  std::uint64_t other_value_ = 0;
  /// Retires the communicator.
  std::optional<BeforeFinalize> ending_;
};

}  // namespace gradsync::detail::mpi
