// An envelope is one MPI message, and what follows it is cut into *pieces* under a second tag. MPI keeps a sender's
// messages in order, so the receiver matches pieces to envelopes by opening each peer's envelopes in turn. Peers have
// separate queues, so that one which stops in mid-message holds up no other.
//
// A send cannot be taken back. If the receiver has no memory for a packet, it receives the pieces one by one into a
// scratch buffer that it has reserved at start-up, and the packets behind it are unharmed.
//
// A request may be read from the caller's own memory, which the caller is free to change once the call has timed out.
// A *trailer* of one byte follows such a request, and says whether it was read in time.
//
// An empty message *ends* one direction of a pair, and is answered in kind, as TCP's FIN is. A worker that has seen all
// its peers' ends has no request pending and nothing on its way to it, so it can free the communicator.
#include "comm/rpc/mpi_transport.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <tuple>

#include "comm/base/buffer.hpp"
#include "comm/bootstrap/mpi/before_finalize.hpp"
#include "comm/bootstrap/mpi/checks.hpp"
#include "comm/device/host/memory.hpp"
#include "comm/health/failure.hpp"

namespace gradsync::detail::remote {
namespace {

constexpr int kEnvelopeTag = 0;
constexpr int kPieceTag = 1;
constexpr int kTrailerTag = 2;
constexpr std::size_t kPieceBytes = std::size_t{16} << 20;
/// To one peer. Later packets wait here, since MPI's time for each message grows with the number that it holds.
constexpr std::size_t kMostPostedSends = 128;

/// A packet on its way. It lies in a list, so that what MPI points to never moves.
struct Transfer {
  Packet packet;
  /// The envelope, or nothing for an end.
  std::string sealed;
  /// A message's bytes, if they are too many for the envelope.
  std::string detached;
  std::vector<MPI_Request> requests;
  std::size_t completed = 0;
  std::size_t pieces_to_discard = 0;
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
  void for_each_piece(const Post& post) {
    const auto cut = [&](void* data, std::size_t size_bytes) {
      for (std::size_t at = 0; at < size_bytes; at += kPieceBytes) {
        post(static_cast<std::byte*>(data) + at, static_cast<int>(std::min(kPieceBytes, size_bytes - at)));
      }
    };
    cut(detached.data(), detached.size());
    for (const Part& part : packet.parts) cut(part.data, part.size_bytes);
  }
};

/// Oldest first.
using Transfers = std::list<Transfer>;

void move_first(Transfers& from, Transfers& to) { to.splice(to.end(), from, from.begin()); }

class MpiWire final : public Wire {
 public:
  MpiWire(MPI_Comm communicator, int size, std::function<void()> before_finalize)
      : communicator_(communicator),
        ended_(static_cast<std::size_t>(size)),
        finalizing_([this, first = std::move(before_finalize), process = getpid()] {
          if (getpid() != process) return;
          first();
          close();
        }) {}

  // Throughout, a list that takes finished transfers is declared before the lock, since dropping a packet may send one.

  void send(Packet packet) override {
    Transfers one(1);
    Transfer& transfer = one.front();
    transfer.packet = std::move(packet);
    Envelope& envelope = transfer.packet.envelope;
    if (envelope.bytes.size() > kMostInlineBytes) transfer.detached = std::exchange(envelope.bytes, {});
    envelope.detached_bytes = transfer.detached.size();
    envelope.has_trailer =
        envelope.kind == Envelope::Kind::request && std::ranges::any_of(transfer.packet.parts, &Part::borrowed);
    transfer.trailer_due = envelope.has_trailer;
    transfer.sealed = seal(envelope);
    const std::lock_guard lock(send_mutex_);
    enqueue(one);
  }

  std::vector<Packet> poll(const Allocate& allocate) override {
    Transfers sent;
    std::vector<Packet> arrived;
    const std::lock_guard receiving(receive_mutex_);
    if (closed_) return arrived;
    for (int taken = 0; taken < 64 && take_envelope();) ++taken;
    for (auto next = sources_.begin(); next != sources_.end();) {
      next = advance(next->second, allocate, arrived) ? sources_.erase(next) : std::next(next);
    }
    const std::lock_guard sending(send_mutex_);
    for (auto next = targets_.begin(); next != targets_.end();) {
      next = advance(next->second, sent) ? targets_.erase(next) : std::next(next);
    }
    if (targets_.empty() && sources_.empty()) busy_until_ = Clock::time_point();
    return arrived;
  }

  bool busy() override { return Clock::now() < busy_until_.load(); }

  void close() noexcept override {
    bool drained = false;
    try {
      for (int peer = 0; peer < std::ssize(ended_); ++peer) end(peer);
      drained = poll_until(Clock::now() + kGrace, [&] {
        poll([](const Description&) -> std::shared_ptr<void> { throw std::runtime_error("the agent is closing"); });
        const std::scoped_lock lock(receive_mutex_, send_mutex_);
        return closed_ || (ends_received_ == ended_.size() && targets_.empty());
      });
    } catch (const std::exception&) {
      drained = false;
    }
    Transfers unsent;
    const std::scoped_lock lock(receive_mutex_, send_mutex_);
    if (std::exchange(closed_, true)) return;
    if (drained) MPI_Comm_free(&communicator_);
    for (auto& [peer, target] : targets_) {
      unsent.splice(unsent.end(), target.waiting);
      abandon(target.posted, false);
    }
    for (auto& [peer, source] : sources_) {
      abandon(source.envelopes, false);
      abandon(source.filling, true);
    }
  }

 private:
  struct Target {
    Transfers waiting;
    Transfers posted;
    std::size_t posted_sends = 0;
  };

  struct Source {
    Transfers envelopes;
    /// Their envelopes are open, and their pieces are being received.
    Transfers filling;
  };

  // Sending. All but `end` need the send lock.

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
    Target& target = targets_[peer];
    move_first(one, target.waiting);
    post_waiting(target);
  }

  void post_waiting(Target& target) {
    while (!target.waiting.empty() && target.posted_sends < kMostPostedSends) {
      move_first(target.waiting, target.posted);
      Transfer& transfer = target.posted.back();
      post_send(target, transfer, transfer.sealed.data(), static_cast<int>(transfer.sealed.size()), kEnvelopeTag);
      transfer.for_each_piece([&](void* data, int length) { post_send(target, transfer, data, length, kPieceTag); });
    }
  }

  void post_send(Target& target, Transfer& transfer, const void* data, int length, int tag) {
    mpi::check(MPI_Isend(data, length, MPI_BYTE, transfer.packet.peer, tag, communicator_, transfer.next_request()),
               "MPI_Isend");
    ++target.posted_sends;
    expect(static_cast<std::size_t>(length));
  }

  /// Returns whether nothing is left to send.
  bool advance(Target& target, Transfers& sent) {
    while (!target.posted.empty() && target.posted.front().complete()) {
      Transfer& transfer = target.posted.front();
      if (std::exchange(transfer.trailer_due, false)) {
        transfer.in_time = Clock::now() < transfer.packet.deadline ? 1 : 0;
        post_send(target, transfer, &transfer.in_time, 1, kTrailerTag);
      } else {
        target.posted_sends -= transfer.requests.size();
        move_first(target.posted, sent);
      }
    }
    post_waiting(target);
    return target.posted.empty();
  }

  // Receiving. These need the receive lock.

  bool take_envelope() {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status{};
    mpi::check(MPI_Improbe(MPI_ANY_SOURCE, kEnvelopeTag, communicator_, &found, &message, &status), "MPI_Improbe");
    if (found == 0) return false;
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    const auto size_bytes = static_cast<std::size_t>(length);
    if (size_bytes > kMostEnvelopeBytes) reject(status.MPI_SOURCE, "it is too long");
    Transfer& transfer = sources_[status.MPI_SOURCE].envelopes.emplace_back();
    transfer.packet.peer = status.MPI_SOURCE;
    transfer.sealed.resize(size_bytes);
    mpi::check(MPI_Imrecv(transfer.sealed.data(), length, MPI_BYTE, &message, transfer.next_request()), "MPI_Imrecv");
    expect(size_bytes);
    return true;
  }

  /// Returns whether nothing is left to receive.
  bool advance(Source& source, const Allocate& allocate, std::vector<Packet>& arrived) {
    // The receives of a later packet would match the pieces that are still to be discarded.
    const auto discarding = [&] { return !source.filling.empty() && source.filling.back().pieces_to_discard > 0; };
    while (!source.envelopes.empty() && !discarding() && source.envelopes.front().complete()) {
      move_first(source.envelopes, source.filling);
      if (!source.filling.back().sealed.empty()) open(source.filling.back(), allocate);
    }
    for (; !source.filling.empty() && receive_rest(source.filling.front()); source.filling.pop_front()) {
      Transfer& transfer = source.filling.front();
      Packet& packet = transfer.packet;
      if (transfer.sealed.empty()) {
        ++ends_received_;
        end(packet.peer);
        continue;
      }
      if (!transfer.detached.empty()) packet.envelope.bytes = std::move(transfer.detached);
      if (transfer.in_time == 0) packet.discarded = std::make_exception_ptr(std::runtime_error("it has timed out"));
      arrived.push_back(std::move(packet));
    }
    return source.envelopes.empty() && source.filling.empty();
  }

  void open(Transfer& transfer, const Allocate& allocate) {
    Packet& packet = transfer.packet;
    try {
      packet.envelope = unseal(transfer.sealed);
    } catch (const std::runtime_error& error) {
      reject(packet.peer, error.what());
    }
    const Envelope& envelope = packet.envelope;
    try {
      transfer.detached.resize(envelope.detached_bytes);
      for (const Description& tensor : envelope.tensors) {
        const std::shared_ptr<void> memory = allocate(tensor);
        packet.parts.push_back({memory.get(), tensor.size_bytes(), memory});
      }
    } catch (const std::exception&) {
      packet.discarded = std::current_exception();
      packet.parts.clear();
      std::string().swap(transfer.detached);
      transfer.pieces_to_discard = ceil_div(envelope.detached_bytes, kPieceBytes);
      for (const Description& tensor : envelope.tensors) {
        transfer.pieces_to_discard += ceil_div(tensor.size_bytes(), kPieceBytes);
      }
    }
    transfer.for_each_piece([&](void* data, int length) { post_receive(transfer, data, length, kPieceTag); });
    transfer.trailer_due = envelope.has_trailer;
    if (transfer.pieces_to_discard == 0) post_trailer_receive(transfer);
    expect(envelope.size_bytes() + envelope.detached_bytes);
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
        if (--transfer.pieces_to_discard == 0) post_trailer_receive(transfer);
      } else if (transfer.pieces_to_discard > 0 && scratch_user_ == nullptr) {
        scratch_user_ = &transfer;
        post_receive(transfer, scratch_.get(), kPieceBytes, kPieceTag);
      } else {
        return transfer.pieces_to_discard == 0;
      }
    }
    return false;
  }

  /// Nothing after a bad envelope can be matched to its pieces, so there is no going on.
  [[noreturn]] static void reject(int peer, std::string_view cause) {
    throw std::runtime_error(fmt::format("rank {} sent a malformed message: {}", peer, cause));
  }

  /// Allows for a link of 100 MB/s. A transfer that takes longer is waiting for its peer, and is not worth a core.
  void expect(std::size_t size_bytes) {
    const std::chrono::nanoseconds length(static_cast<std::int64_t>(size_bytes) * 10);
    busy_until_ = std::max(busy_until_.load(), Clock::now()) + length;
  }

  /// Gives up on transfers whose peer does not answer. MPI may still touch their memory, so that has to stay.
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
  /// Written under both locks.
  bool closed_ = false;

  std::mutex receive_mutex_;
  std::map<int, Source> sources_;
  std::size_t ends_received_ = 0;
  /// It takes no physical memory until it is used.
  std::shared_ptr<void> scratch_ = host::allocate(kPieceBytes);
  const Transfer* scratch_user_ = nullptr;

  std::mutex send_mutex_;
  std::map<int, Target> targets_;
  /// Whether each peer has been sent the end.
  std::vector<bool> ended_;

  mpi::BeforeFinalize finalizing_;
};

}  // namespace

std::unique_ptr<Wire> make_mpi_wire(MPI_Comm communicator, int size, std::function<void()> before_finalize) {
  return std::make_unique<MpiWire>(communicator, size, std::move(before_finalize));
}

}  // namespace gradsync::detail::remote
