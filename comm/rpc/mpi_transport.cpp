// Sends packets over MPI. The envelope is one MPI message, and the payloads follow in *chunks* under a second tag. MPI
// keeps a sender's messages in order, so the receiver matches chunks to envelopes by parsing each peer's envelopes in
// turn. Each peer has its own queues, so a peer that stalls in the middle of a packet delays no other.
//
// An MPI send cannot be cancelled. If the receiver has no memory for a packet, it therefore receives the chunks one by
// one into a scratch buffer reserved at start-up and discards them, so that later packets still arrive.
//
// A request may be read straight from the caller's memory, which the caller may overwrite once the call has timed out.
// A one-byte *trailer* follows such a request, and says whether it was read before the deadline.
//
// To close, a worker sends each peer an empty *end marker*, which the peer answers with its own, like TCP's FIN. Once
// all peers' markers have arrived, nothing more is on its way, so the worker can free the communicator.
#include "comm/rpc/mpi_transport.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "comm/base/buffer.hpp"
#include "comm/bootstrap/mpi/before_finalize.hpp"
#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/device/host/memory.hpp"
#include "comm/health/failure.hpp"

namespace gradsync::detail::remote {
namespace {

constexpr int kEnvelopeTag = 0;
constexpr int kChunkTag = 1;
constexpr int kTrailerTag = 2;
constexpr std::size_t kChunkBytes = std::size_t{16} << 20;
/// The limit of outstanding `MPI_Isend`s to one peer. MPI gets slower the more it holds, so later packets wait here.
constexpr std::size_t kMaxPostedSends = 128;

/// A packet being sent or received. Transfers are kept in lists, so that the buffers given to MPI never move.
struct Transfer {
  Packet packet;
  /// The serialised envelope, which is empty for an end marker.
  std::string header;
  /// `Message::bytes`, if they are too long to travel inside the envelope.
  std::string detached;
  std::vector<MPI_Request> requests;
  std::size_t completed = 0;
  std::size_t chunks_to_discard = 0;
  bool trailer_due = false;
  std::uint8_t in_time = 1;

  MPI_Request* next_request() { return &requests.emplace_back(MPI_REQUEST_NULL); }

  bool complete() {
    for (; completed < requests.size(); ++completed) {
      int finished = 0;
      mpi::check(MPI_Test(&requests[completed], &finished, MPI_STATUS_IGNORE), "MPI_Test");
      if (finished == 0) return false;
    }
    return true;
  }

  template <class Post>
  void for_each_chunk(const Post& post) {
    const auto cut = [&](void* data, std::size_t size_bytes) {
      for (std::size_t at = 0; at < size_bytes; at += kChunkBytes) {
        post(static_cast<std::byte*>(data) + at, static_cast<int>(std::min(kChunkBytes, size_bytes - at)));
      }
    };
    cut(detached.data(), detached.size());
    for (const Payload& payload : packet.payloads) cut(payload.data, payload.size_bytes);
  }
};

using Transfers = std::list<Transfer>;

void move_first(Transfers& from, Transfers& to) { to.splice(to.end(), from, from.begin()); }

class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm communicator, int size, std::function<void()> before_finalize)
      : communicator_(communicator),
        ended_(static_cast<std::size_t>(size)),
        finalizing_([this, first = std::move(before_finalize), process = getpid()] {
          if (getpid() != process) return;
          first();
          close();
        }) {}

  // Lists that collect finished transfers are declared before the locks, since destroying a packet may send another.

  void send(Packet packet) override {
    Transfers one(1);
    Transfer& transfer = one.front();
    transfer.packet = std::move(packet);
    Envelope& envelope = transfer.packet.envelope;
    if (envelope.bytes.size() > kMaxInlineBytes) transfer.detached = std::exchange(envelope.bytes, {});
    envelope.detached_bytes = transfer.detached.size();
    envelope.has_trailer =
        envelope.kind == Envelope::Kind::request && std::ranges::any_of(transfer.packet.payloads, &Payload::borrowed);
    transfer.trailer_due = envelope.has_trailer;
    transfer.header = serialize(envelope);
    const std::lock_guard lock(send_mutex_);
    enqueue(one);
  }

  std::vector<Packet> poll(const Allocate& allocate) override {
    Transfers sent;
    std::vector<Packet> arrived;
    const std::lock_guard receive_lock(receive_mutex_);
    if (closed_) return arrived;
    for (int taken = 0; taken < 64 && take_envelope();) ++taken;
    for (auto next = receive_queues_.begin(); next != receive_queues_.end();) {
      next = advance(next->second, allocate, arrived) ? receive_queues_.erase(next) : std::next(next);
    }
    const std::lock_guard send_lock(send_mutex_);
    for (auto next = send_queues_.begin(); next != send_queues_.end();) {
      next = advance(next->second, sent) ? send_queues_.erase(next) : std::next(next);
    }
    if (send_queues_.empty() && receive_queues_.empty()) busy_until_ = Clock::time_point();
    return arrived;
  }

  bool busy() override { return Clock::now() < busy_until_.load(); }

  void close() noexcept override {
    bool drained = false;
    try {
      for (int peer = 0; peer < std::ssize(ended_); ++peer) end(peer);
      drained = poll_until(Clock::now() + kGrace, [&] {
        poll([](const TensorInfo&) -> std::shared_ptr<void> { throw std::runtime_error("the agent is closing"); });
        const std::scoped_lock lock(receive_mutex_, send_mutex_);
        return closed_ || (ends_received_ == ended_.size() && send_queues_.empty());
      });
    } catch (const std::exception&) {
      drained = false;
    }
    Transfers unsent;
    const std::scoped_lock lock(receive_mutex_, send_mutex_);
    if (std::exchange(closed_, true)) return;
    if (drained) MPI_Comm_free(&communicator_);
    for (auto& [peer, queue] : send_queues_) {
      unsent.splice(unsent.end(), queue.waiting);
      abandon(queue.posted, false);
    }
    for (auto& [peer, queue] : receive_queues_) {
      abandon(queue.envelopes, false);
      abandon(queue.receiving, true);
    }
  }

 private:
  struct SendQueue {
    Transfers waiting;
    Transfers posted;
    std::size_t posted_sends = 0;
  };

  struct ReceiveQueue {
    Transfers envelopes;
    /// The transfers whose envelopes have been parsed, and whose chunks are being received.
    Transfers receiving;
  };

  // The sending functions below need `send_mutex_`, except `end`, which locks it.

  void end(int peer) {
    Transfers one(1);
    one.front().packet.peer = peer;
    const std::lock_guard lock(send_mutex_);
    enqueue(one);
    ended_[static_cast<std::size_t>(peer)] = true;
  }

  void enqueue(Transfers& one) {
    const int peer = one.front().packet.peer;
    if (closed_ || ended_[static_cast<std::size_t>(peer)]) return;
    SendQueue& queue = send_queues_[peer];
    move_first(one, queue.waiting);
    post_waiting(queue);
  }

  void post_waiting(SendQueue& queue) {
    while (!queue.waiting.empty() && queue.posted_sends < kMaxPostedSends) {
      move_first(queue.waiting, queue.posted);
      Transfer& transfer = queue.posted.back();
      post_send(queue, transfer, transfer.header.data(), static_cast<int>(transfer.header.size()), kEnvelopeTag);
      transfer.for_each_chunk([&](void* data, int length) { post_send(queue, transfer, data, length, kChunkTag); });
    }
  }

  void post_send(SendQueue& queue, Transfer& transfer, const void* data, int length, int tag) {
    mpi::check(MPI_Isend(data, length, MPI_BYTE, transfer.packet.peer, tag, communicator_, transfer.next_request()),
               "MPI_Isend");
    ++queue.posted_sends;
    extend_busy_period(static_cast<std::size_t>(length));
  }

  /// Returns whether nothing is left to send.
  bool advance(SendQueue& queue, Transfers& sent) {
    while (!queue.posted.empty() && queue.posted.front().complete()) {
      Transfer& transfer = queue.posted.front();
      if (std::exchange(transfer.trailer_due, false)) {
        transfer.in_time = Clock::now() < transfer.packet.deadline ? 1 : 0;
        post_send(queue, transfer, &transfer.in_time, 1, kTrailerTag);
      } else {
        queue.posted_sends -= transfer.requests.size();
        move_first(queue.posted, sent);
      }
    }
    post_waiting(queue);
    return queue.posted.empty();
  }

  // The receiving functions below need `receive_mutex_`.

  bool take_envelope() {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status{};
    mpi::check(MPI_Improbe(MPI_ANY_SOURCE, kEnvelopeTag, communicator_, &found, &message, &status), "MPI_Improbe");
    if (found == 0) return false;
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    const auto size_bytes = static_cast<std::size_t>(length);
    if (size_bytes > kMaxEnvelopeBytes) reject(status.MPI_SOURCE, "it is too long");
    Transfer& transfer = receive_queues_[status.MPI_SOURCE].envelopes.emplace_back();
    transfer.packet.peer = status.MPI_SOURCE;
    transfer.header.resize(size_bytes);
    mpi::check(MPI_Imrecv(transfer.header.data(), length, MPI_BYTE, &message, transfer.next_request()), "MPI_Imrecv");
    extend_busy_period(size_bytes);
    return true;
  }

  /// Returns whether nothing is left to receive.
  bool advance(ReceiveQueue& queue, const Allocate& allocate, std::vector<Packet>& arrived) {
    // While chunks remain to be discarded, later packets must not post receives, which would match those chunks.
    const auto discarding = [&] { return !queue.receiving.empty() && queue.receiving.back().chunks_to_discard > 0; };
    while (!queue.envelopes.empty() && !discarding() && queue.envelopes.front().complete()) {
      move_first(queue.envelopes, queue.receiving);
      if (!queue.receiving.back().header.empty()) open(queue.receiving.back(), allocate);
    }
    for (; !queue.receiving.empty() && receive_rest(queue.receiving.front()); queue.receiving.pop_front()) {
      Transfer& transfer = queue.receiving.front();
      Packet& packet = transfer.packet;
      if (transfer.header.empty()) {
        ++ends_received_;
        end(packet.peer);
        continue;
      }
      if (!transfer.detached.empty()) packet.envelope.bytes = std::move(transfer.detached);
      if (transfer.in_time == 0) packet.discarded = std::make_exception_ptr(std::runtime_error("it has timed out"));
      arrived.push_back(std::move(packet));
    }
    return queue.envelopes.empty() && queue.receiving.empty();
  }

  void open(Transfer& transfer, const Allocate& allocate) {
    Packet& packet = transfer.packet;
    try {
      packet.envelope = deserialize(transfer.header);
    } catch (const std::runtime_error& error) {
      reject(packet.peer, error.what());
    }
    const Envelope& envelope = packet.envelope;
    try {
      transfer.detached.resize(envelope.detached_bytes);
      for (const TensorInfo& tensor : envelope.tensors) {
        const std::shared_ptr<void> memory = allocate(tensor);
        packet.payloads.push_back({memory.get(), tensor.size_bytes(), memory});
      }
    } catch (const std::exception&) {
      packet.discarded = std::current_exception();
      packet.payloads.clear();
      std::string().swap(transfer.detached);
      transfer.chunks_to_discard = ceil_div(envelope.detached_bytes, kChunkBytes);
      for (const TensorInfo& tensor : envelope.tensors) {
        transfer.chunks_to_discard += ceil_div(tensor.size_bytes(), kChunkBytes);
      }
    }
    transfer.for_each_chunk([&](void* data, int length) { post_receive(transfer, data, length, kChunkTag); });
    transfer.trailer_due = envelope.has_trailer;
    if (transfer.chunks_to_discard == 0) post_trailer_receive(transfer);
    extend_busy_period(envelope.size_bytes() + envelope.detached_bytes);
  }

  void post_receive(Transfer& transfer, void* data, int length, int tag) {
    mpi::check(MPI_Irecv(data, length, MPI_BYTE, transfer.packet.peer, tag, communicator_, transfer.next_request()),
               "MPI_Irecv");
  }

  void post_trailer_receive(Transfer& transfer) {
    if (std::exchange(transfer.trailer_due, false)) post_receive(transfer, &transfer.in_time, 1, kTrailerTag);
  }

  /// Returns whether all of the packet has been received.
  bool receive_rest(Transfer& transfer) {
    while (transfer.complete()) {
      if (scratch_user_ == &transfer) {
        scratch_user_ = nullptr;
        if (--transfer.chunks_to_discard == 0) post_trailer_receive(transfer);
      } else if (transfer.chunks_to_discard > 0 && scratch_user_ == nullptr) {
        scratch_user_ = &transfer;
        post_receive(transfer, scratch_.get(), kChunkBytes, kChunkTag);
      } else {
        return transfer.chunks_to_discard == 0;
      }
    }
    return false;
  }

  /// A malformed envelope fails the whole agent, because later chunks could no longer be matched to their envelopes.
  [[noreturn]] static void reject(int peer, std::string_view cause) {
    throw std::runtime_error(fmt::format("rank {} sent a malformed message: {}", peer, cause));
  }

  /// Keeps `busy` true for as long as these bytes take at 100 MB/s. A slower transfer is not worth spinning for.
  void extend_busy_period(std::size_t size_bytes) {
    const std::chrono::nanoseconds length(static_cast<std::int64_t>(size_bytes) * 10);
    busy_until_ = std::max(busy_until_.load(), Clock::now()) + length;
  }

  /// Abandons transfers whose peer does not answer. Their buffers are leaked, since MPI may still access them.
  void abandon(Transfers& transfers, bool cancel_receives) {
    if (transfers.empty()) return;
    for (Transfer& transfer : transfers) {
      for (MPI_Request& request : transfer.requests) {
        if (request == MPI_REQUEST_NULL) continue;
        if (cancel_receives) MPI_Cancel(&request);
        MPI_Request_free(&request);
      }
    }
    keep_forever(std::make_shared<std::pair<Transfers, std::shared_ptr<void>>>(std::move(transfers), scratch_));
  }

  MPI_Comm communicator_;
  std::atomic<Clock::time_point> busy_until_{};
  /// Written with both mutexes held, so either is enough to read it.
  bool closed_ = false;

  std::mutex receive_mutex_;
  std::map<int, ReceiveQueue> receive_queues_;
  std::size_t ends_received_ = 0;
  /// Receives discarded chunks. It takes no physical memory until it is first used.
  std::shared_ptr<void> scratch_ = host::allocate(kChunkBytes);
  const Transfer* scratch_user_ = nullptr;

  std::mutex send_mutex_;
  std::map<int, SendQueue> send_queues_;
  /// Whether the end marker has been sent to each peer.
  std::vector<bool> ended_;

  mpi::BeforeFinalize finalizing_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(MPI_Comm communicator, int size, std::function<void()> before_finalize) {
  return std::make_unique<MpiTransport>(communicator, size, std::move(before_finalize));
}

}  // namespace gradsync::detail::remote
