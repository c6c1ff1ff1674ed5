// Host groups whose ranks are threads, over a transport in memory that counts what they send.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <tuple>
#include <vector>

#include "comm/health/monitor.hpp"
#include "comm/host/host_backend.hpp"

namespace gradsync::test {

/// What one rank has sent, and with whom it has exchanged messages in either direction.
struct Traffic {
  std::size_t messages = 0;
  std::size_t bytes = 0;
  std::set<int> peers{};
};

struct Mailbox {
  std::mutex mutex;
  std::condition_variable arrived;
  /// By communicator, tag and sender.
  std::map<std::tuple<std::uint64_t, std::uint64_t, int>, std::deque<std::vector<std::byte>>> messages;
  /// Only the mailbox's own rank writes this.
  Traffic traffic;
};

class CountingTransport final : public detail::host::Transport {
 public:
  CountingTransport(std::span<Mailbox> mailboxes, int rank, std::span<const std::uint64_t> host_ids,
                    std::uint64_t communicator = 0)
      : Transport(rank, host_ids), mailboxes_(mailboxes), host_ids_(host_ids), communicator_(communicator) {}

  [[nodiscard]] Names names() const override { return {"threads", "the test's transport"}; }
  void require_running(const char* /*call*/) const override {}

  void send(const void* data, std::size_t size_bytes, int peer) override {
    Traffic& traffic = mailbox(rank()).traffic;
    ++traffic.messages;
    traffic.bytes += size_bytes;
    traffic.peers.insert(peer);
    const auto* bytes = static_cast<const std::byte*>(data);
    const std::lock_guard lock(mailbox(peer).mutex);
    mailbox(peer).messages[{communicator_, tag(), rank()}].emplace_back(bytes, bytes + size_bytes);
    mailbox(peer).arrived.notify_all();
  }

  void recv(void* data, std::size_t size_bytes, int peer) override {
    mailbox(rank()).traffic.peers.insert(peer);
    receives_.emplace_back(std::span(static_cast<std::byte*>(data), size_bytes), peer);
  }

  void complete(const detail::Wait& wait) override {
    Mailbox& own = mailbox(rank());
    for (const auto& [to, peer] : std::exchange(receives_, {})) {
      std::unique_lock lock(own.mutex);
      auto& queue = own.messages[{communicator_, tag(), peer}];
      const bool in_time = wait.until(
          [&] { return own.arrived.wait_for(lock, std::chrono::milliseconds(20), [&] { return !queue.empty(); }); });
      if (!in_time) wait.time_out_waiting_for({peer});
      if (queue.front().size() != to.size()) wait.fail("a message has the wrong size");
      std::ranges::copy(queue.front(), to.begin());
      queue.pop_front();
    }
  }

  bool abandon() noexcept override { return true; }

  /// All ranks stay together and keep their numbers.
  std::unique_ptr<Transport> split(int /*color*/, int /*key*/, const detail::Wait& /*wait*/) override {
    return std::make_unique<CountingTransport>(mailboxes_, rank(), host_ids_, detail::mix(communicator_, ++splits_));
  }

 private:
  [[nodiscard]] Mailbox& mailbox(int owner) const { return mailboxes_[static_cast<std::size_t>(owner)]; }

  std::span<Mailbox> mailboxes_;
  std::span<const std::uint64_t> host_ids_;
  std::uint64_t communicator_;
  std::uint64_t splits_ = 0;
  std::vector<std::pair<std::span<std::byte>, int>> receives_;
};

class ThreadRanks {
 public:
  /// Rank r is on the host `host_ids[r]`.
  explicit ThreadRanks(std::vector<std::uint64_t> host_ids, const detail::host::Tuning& tuning = {})
      : host_ids_(std::move(host_ids)), mailboxes_(size()), groups_(size()) {
    on_threads([&](std::size_t index) {
      const auto rank = static_cast<int>(index);
      auto context = detail::Context::make(rank, static_cast<int>(size()), Device::host(), std::chrono::minutes(1), {});
      context.monitor = std::make_shared<detail::Monitor>(context, nullptr);
      const auto make_transport = [&] { return std::make_unique<CountingTransport>(mailboxes_, rank, host_ids_); };
      groups_[index] = detail::Access::group(detail::host::start_backend(context, make_transport, tuning));
    });
  }

  [[nodiscard]] std::size_t size() const { return host_ids_.size(); }

  /// Calls `call(group, rank)` on all ranks at once, and returns each rank's traffic during that.
  template <class Call>
  std::vector<Traffic> run(Call call) {
    for (Mailbox& mailbox : mailboxes_) mailbox.traffic = {};
    on_threads([&](std::size_t rank) {
      if (const auto& group = groups_[rank]) call(*group, rank);
    });
    std::vector<Traffic> traffic(size());
    std::ranges::transform(mailboxes_, traffic.begin(), &Mailbox::traffic);
    return traffic;
  }

 private:
  void on_threads(const std::function<void(std::size_t)>& call) const {
    std::vector<std::jthread> threads(size());
    for (std::size_t rank = 0; rank < size(); ++rank) {
      threads[rank] = std::jthread([&call, rank] {
        try {
          call(rank);
        } catch (const std::exception& error) {
          ADD_FAILURE() << "rank " << rank << ": " << error.what();
        }
      });
    }
  }

  std::vector<std::uint64_t> host_ids_;
  std::vector<Mailbox> mailboxes_;
  std::vector<std::optional<ProcessGroup>> groups_;
};

}  // namespace gradsync::test
