#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "comm/health/failure.hpp"

namespace gradsync::detail::host {

/// Groups the ranks by host. The ranks of one host can share memory.
struct Hosts {
  /// The ranks of each host in ascending order, and the hosts in the order of their first ranks.
  std::vector<std::vector<int>> ranks;
  /// This rank is `ranks[host][local_rank]`.
  std::size_t host = 0;
  std::size_t local_rank = 0;

  [[nodiscard]] const std::vector<int>& local_ranks() const { return ranks[host]; }
  /// Returns how many ranks the smallest host has.
  [[nodiscard]] std::size_t fewest_ranks() const {
    return std::ranges::min_element(ranks, {}, &std::vector<int>::size)->size();
  }
};

/// Tagged point-to-point messages between a group's ranks, which is all that the host algorithms need of a network.
/// One thread may use it at a time.
class Transport {
 public:
  /// The names of the backend ("mpi") and of the library under it ("MPI").
  struct Names {
    const char* backend;
    const char* library;
  };

  virtual ~Transport() = default;

  [[nodiscard]] virtual Names names() const = 0;
  /// Rejects `call` if the library has been shut down. Any thread may call this.
  virtual void require_running(const char* call) const = 0;
  /// These two start a message. In an exchange, call `send` first. Otherwise the peer starts sending before it sees our
  /// request, its clear-to-send queues behind that data, and the two directions of a TCP link take turns.
  virtual void send(const void* data, std::size_t size_bytes, int peer) = 0;
  virtual void recv(void* data, std::size_t size_bytes, int peer) = 0;
  /// Waits for all messages that were started.
  virtual void complete(const Wait& wait) = 0;
  /// After a failure, this cancels the receives, and returns whether no message is left that may touch memory.
  virtual bool abandon() noexcept = 0;
  /// Collective. Returns null for a negative colour.
  virtual std::unique_ptr<Transport> split(int color, int key, const Wait& wait) = 0;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Hosts& hosts() const { return hosts_; }
  /// Treats every rank as a host of its own from now on. All ranks do so together.
  void separate_hosts();

  /// Messages from now on match only those with the same tag, so that mismatched operations never exchange data.
  void set_tag(std::uint64_t tag) { tag_ = tag; }
  [[nodiscard]] std::uint64_t tag() const { return tag_; }

  /// Returns the largest `value` of all ranks. It is a barrier too.
  std::uint64_t agree_on_max(std::uint64_t value, const Wait& wait);
  /// Returns the `value` of the first rank of this host.
  std::uint64_t broadcast_on_host(std::uint64_t value, const Wait& wait);

 protected:
  /// `host_ids` has a number for each rank, which is equal for ranks that can share memory.
  Transport(int rank, std::span<const std::uint64_t> host_ids);

 private:
  int rank_;
  int size_;
  Hosts hosts_;
  std::uint64_t tag_ = 0;
  // These are members because the network may touch them after a failed wait has returned.
  std::uint64_t own_value_ = 0;
  std::uint64_t other_value_ = 0;
};

}  // namespace gradsync::detail::host
