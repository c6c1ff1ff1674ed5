#pragma once

#include <memory>

#include "comm/device/host/memory.hpp"
#include "comm/host/device_staging.hpp"
#include "comm/host/message_exchange.hpp"
#include "comm/host/shm/shm_collectives.hpp"

namespace gradsync::detail::host {

/// Picks the algorithm for each operation and runs it, blocking. One thread may use it at a time.
class Engine {
 public:
  /// Collective.
  Engine(Context context, std::unique_ptr<Transport> transport, std::shared_ptr<SharedAllocations> allocations,
         const Tuning& tuning);

  void execute(const Operation& operation, const Signature& signature, const Wait& wait);

  /// Collective. Allocates host memory, which is shared between the ranks if they are all on one host.
  std::shared_ptr<void> allocate(std::size_t size_bytes, const Wait& wait);
  /// See `Backend::share`.
  std::shared_ptr<void> share(void* address, std::size_t size_bytes, const Wait& wait);
  /// Collective.
  std::unique_ptr<Transport> split(int color, int key, const Wait& wait);

  /// After a failure, this cancels messages and copies. If some cannot be, the group's memory is never freed.
  void abandon() noexcept;

  // Any thread may call these.

  [[nodiscard]] const Transport& transport() const { return *transport_; }
  [[nodiscard]] bool one_host() const { return transport_->hosts().ranks.size() == 1; }
  /// Whether the operation calls neither the transport, nor CUDA, nor the user, and so cannot get stuck past its
  /// deadline.
  [[nodiscard]] bool can_run_inline(const Operation& operation, const Signature& signature) const;
  /// Null if the group works on host memory only.
  [[nodiscard]] DeviceBridge* bridge() const { return staging_ ? &staging_->bridge() : nullptr; }
  LocalWork& local_work(Device device) { return device.is_host() ? host_work_ : bridge()->local_work(); }

 private:
  /// Returns null if the ranks cannot share memory.
  std::shared_ptr<SharedMemory> map_shared(std::size_t size_bytes, const Wait& wait);
  struct Task {
    const Wait& wait;
    LocalWork& local;
    /// Null if the operation's buffers are in host memory.
    DeviceStaging* staging;
  };

  static void run(const op::Compute& compute, const Task& task);
  void run(const op::Allreduce& allreduce, const Task& task);
  void run(const op::ReduceScatter& scatter, const Task& task);
  void run(const op::AllgatherShards& gather, const Task& task);
  void run(const op::Allgather& gather, const Task& task) { exchange(gather.inputs, 1, gather.outputs, task); }
  void run(const op::Alltoall& all, const Task& task) { exchange(all.inputs, ranks(), all.outputs, task); }
  void run(const op::Broadcast& broadcast, const Task& task);
  void run(const op::Send& send, const Task& task) { send_or_recv(send.buffers, send.peer, true, task); }
  void run(const op::Recv& recv, const Task& task) { send_or_recv(recv.buffers, recv.peer, false, task); }
  void run(const op::Exchange& exchange, const Task& task) {
    message_exchange_.run(exchange, task.staging != nullptr ? bridge() : nullptr, task.wait);
  }
  void run(const op::Barrier& /*barrier*/, const Task& task) { barrier(task.wait); }
  void run(const op::Norm& norm, const Task& task);
  /// An operation on the host reports its own failure, so there is nothing for a token to find out.
  static void run(const op::StepToken& /*token*/, const Task& /*task*/) {}

  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(context_.size); }
  /// Tags messages with the collective's signature and sequence number, so that they never match a later collective's.
  void begin_collective(const Signature& signature);
  void compare(const Signature& signature, const Wait& wait);
  void barrier(const Wait& wait);
  /// Runs an allgather if `blocks` is 1, and an all-to-all if each input has a block for each rank.
  void exchange(std::span<const Buffer> inputs, std::size_t blocks, std::span<const Buffer> outputs, const Task& task);
  /// The blocks that `round` writes must follow each other without gaps.
  void allgather_by_relays(const Round& round, const Wait& wait);
  /// Runs one round of a broadcast if `root` is given, and otherwise of an allgather or all-to-all.
  void run_round(const Round& round, std::optional<int> root, const Wait& wait);
  void send_or_recv(std::span<const Buffer> buffers, int peer, bool sends, const Task& task);
  void broadcast_coalesced(const op::Broadcast& broadcast, const Task& task);
  /// Cuts `whole` into rounds, and calls `visit(round)` for each, in host memory.
  template <class Visit>
  void for_each_round(const Round& whole, const Task& task, Visit visit);

  Context context_;
  /// The most that a round carries of each block, when there is a block for every rank.
  std::size_t block_bytes_;
  /// The most that a round carries of all blocks together.
  std::size_t round_bytes_;
  std::unique_ptr<Transport> transport_;
  std::shared_ptr<SharedAllocations> allocations_;
  std::shared_ptr<ShmGroup> shm_;
  HostWork host_work_;
  std::unique_ptr<DeviceStaging> staging_;
  Allreduce allreduce_;
  ShardExchange shard_exchange_;
  MessageExchange message_exchange_;
  /// Present if all ranks are on one host.
  std::optional<ShmCollectives> shm_collectives_;
  std::vector<Buffer> buffers_;
  std::vector<std::byte> scratch_;
  std::uint64_t sequence_ = 0;
};

}  // namespace gradsync::detail::host
