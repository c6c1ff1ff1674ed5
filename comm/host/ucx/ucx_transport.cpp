#include "comm/host/ucx/ucx_transport.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "comm/base/hash.hpp"

namespace gradsync::detail::host {
namespace {

/// Transports that share their endpoints are kept apart by an id. A UCX tag is a hash of that id, the sender and the
/// operation's tag.
class UcxTransport final : public Transport {
 public:
  struct Members {
    /// Each rank's number at the endpoints, and its host.
    std::vector<int> endpoints{};
    std::vector<std::uint64_t> host_ids{};
  };

  UcxTransport(std::shared_ptr<ucx::Endpoints> endpoints, std::uint64_t id, int rank, Members members)
      : Transport(rank, members.host_ids), endpoints_(std::move(endpoints)), id_(id), members_(std::move(members)) {}

  // Requests are left only if start-up has failed in the middle of an exchange.
  ~UcxTransport() override { abandon(); }

  [[nodiscard]] Names names() const override { return {"ucx", "UCX"}; }
  void require_running(const char* /*call*/) const override {}

  void send(const void* data, std::size_t size_bytes, int peer) override {
    messages_.push_back({peer, size_bytes});
    requests_.push_back(
        endpoints_->send(data, size_bytes, members_.endpoints[static_cast<std::size_t>(peer)], ucx_tag(rank())));
  }

  void recv(void* data, std::size_t size_bytes, int peer) override {
    messages_.push_back({peer, size_bytes});
    requests_.push_back(endpoints_->recv(data, size_bytes, ucx_tag(peer)));
  }

  void complete(const Wait& wait) override {
    if (requests_.empty()) return;
    for (const Backoff backoff; !endpoints_->test(requests_);) {
      wait.failure().refresh_and_check();
      if (Clock::now() >= wait.deadline() && !endpoints_->test(requests_))
        wait.time_out_waiting_for(unfinished_peers());
      const Clock::duration sleep = backoff.sleep();
      sleep == Clock::duration::zero() ? std::this_thread::yield() : endpoints_->await_news(sleep);
    }
    for (std::size_t i = 0; i < requests_.size(); ++i) check_outcome(messages_[i], requests_[i], wait);
    messages_.clear();
    requests_.clear();
  }

  bool abandon() noexcept override {
    const bool all_ended = requests_.empty() || endpoints_->abandon(requests_);
    messages_.clear();
    requests_.clear();
    return all_ended;
  }

  std::unique_ptr<Transport> split(int color, int key, const Wait& wait) override {
    const std::uint64_t id = mix(id_, ++splits_, color);
    gather_places({color, key, rank()}, wait);
    if (color < 0) return nullptr;
    std::erase_if(places_, [&](const Place& place) { return place.color != color; });
    std::ranges::sort(places_, {}, [](const Place& place) { return std::pair(place.key, place.rank); });
    Members members;
    for (const Place& place : places_) {
      members.endpoints.push_back(members_.endpoints[static_cast<std::size_t>(place.rank)]);
      members.host_ids.push_back(members_.host_ids[static_cast<std::size_t>(place.rank)]);
    }
    const auto own = static_cast<int>(std::ranges::find(places_, rank(), &Place::rank) - places_.begin());
    return std::make_unique<UcxTransport>(endpoints_, id, own, std::move(members));
  }

 private:
  struct Message {
    int peer;
    std::size_t size_bytes;
  };

  struct Place {
    int color;
    int key;
    int rank;
  };

  [[nodiscard]] std::uint64_t ucx_tag(int sender) const { return mix(id_, sender, tag()); }

  /// Bruck's allgather: in each round a rank doubles what it has with what the rank that far ahead has.
  void gather_places(Place own, const Wait& wait) {
    places_.assign(static_cast<std::size_t>(size()), own);
    for (int have = 1; have < size(); have *= 2) {
      const std::size_t size_bytes = static_cast<std::size_t>(std::min(have, size() - have)) * sizeof(Place);
      send(places_.data(), size_bytes, (rank() + size() - have) % size());
      recv(&places_[static_cast<std::size_t>(have)], size_bytes, (rank() + have) % size());
      complete(wait);
    }
  }

  void check_outcome(const Message& message, const ucx::Request& request, const Wait& wait) const {
    const bool too_short = request.incoming && request.status == UCS_OK && request.received_bytes != message.size_bytes;
    if (too_short || request.status == UCS_ERR_MESSAGE_TRUNCATED) {
      const auto [low, high] = std::minmax({rank(), message.peer});
      wait.fail_with_inquiry(fmt::format("rank {} and rank {} passed different counts or types", low, high),
                             {low, high});
    }
    if (request.status == UCS_OK || request.status == UCS_INPROGRESS) return;
    throw PeerError(fmt::format("an error in UCX's connection to rank {}: {} (UCX_LOG_LEVEL=info says more)",
                                message.peer, ucx::api().ucs_status_string(request.status)));
  }

  [[nodiscard]] std::vector<int> unfinished_peers() const {
    std::vector<int> peers;
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i].handle != nullptr) peers.push_back(messages_[i].peer);
    }
    return peers;
  }

  std::shared_ptr<ucx::Endpoints> endpoints_;
  std::uint64_t id_;
  Members members_;
  std::uint64_t splits_ = 0;
  std::vector<Message> messages_;
  std::vector<ucx::Request> requests_;
  /// This is a member because the network may touch it after a failed wait has returned.
  std::vector<Place> places_;
};

}  // namespace

std::unique_ptr<Transport> make_ucx_transport(std::shared_ptr<ucx::Endpoints> endpoints, int rank,
                                              const std::vector<std::uint64_t>& host_ids) {
  UcxTransport::Members members{.host_ids = host_ids};
  for (int other = 0; other < std::ssize(host_ids); ++other) members.endpoints.push_back(other);
  return std::make_unique<UcxTransport>(std::move(endpoints), 0, rank, std::move(members));
}

}  // namespace gradsync::detail::host
