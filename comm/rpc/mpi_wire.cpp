// An envelope is one MPI message, and each part one or more under a second tag. MPI keeps a sender's messages in order,
// so the receiver matches parts to envelopes by opening each peer's envelopes in turn. Peers have separate queues, so
// that one which stops in mid-message holds up no other.
#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include <gradsync/rpc_mpi.hpp>

#include "comm/context.hpp"
#include "comm/mpi/before_finalize.hpp"
#include "comm/mpi/checks.hpp"
#include "comm/mpi/retire.hpp"
#include "comm/mpi/side_channel.hpp"
#include "comm/rpc/core.hpp"

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): requests are completed by MPI_Test, or given up on

namespace gradsync {
namespace detail::remote {
namespace {

using namespace std::chrono_literals;

constexpr int kEnvelopeTag = 0;
constexpr int kPartTag = 1;

/// A packet on its way. It lies on the heap, so that what MPI points to never moves.
struct Transfer {
  Packet packet;
  std::string sealed;
  std::vector<MPI_Request> requests;

  bool complete() {
    for (; !requests.empty(); requests.pop_back()) {
      int finished = 0;
      mpi::check(MPI_Test(&requests.back(), &finished, MPI_STATUS_IGNORE), "MPI_Test");
      if (finished == 0) return false;
    }
    return true;
  }
};

/// By peer, oldest first.
using Queues = std::map<int, std::deque<std::shared_ptr<Transfer>>>;

std::vector<std::shared_ptr<Transfer>> take_complete(Queues& queues) {
  std::vector<std::shared_ptr<Transfer>> complete;
  for (auto peer = queues.begin(); peer != queues.end();) {
    auto& queue = peer->second;
    for (; !queue.empty() && queue.front()->complete(); queue.pop_front()) complete.push_back(queue.front());
    peer = queue.empty() ? queues.erase(peer) : std::next(peer);
  }
  return complete;
}

/// MPI cannot take back a transfer, so its memory has to stay.
bool abandon(Queues& queues) {
  for (auto& [peer, queue] : queues) {
    for (const auto& transfer : queue) {
      for (MPI_Request& request : transfer->requests) {
        if (request != MPI_REQUEST_NULL) MPI_Request_free(&request);
      }
      keep_forever(transfer);
    }
  }
  return !std::exchange(queues, {}).empty();
}

class MpiWire final : public Wire {
 public:
  explicit MpiWire(MPI_Comm own) : communicator_(own) {}

  void serve(std::weak_ptr<Core> core) { core_ = std::move(core); }

  void send(Packet packet) override {
    const auto transfer = std::make_shared<Transfer>(std::move(packet));
    transfer->sealed = seal(transfer->packet.envelope);
    const int peer = transfer->packet.peer;
    const std::lock_guard lock(send_mutex_);
    require_open();
    outgoing_[peer].push_back(transfer);
    const auto post = [&](void* data, int size_bytes, int tag) {
      MPI_Request& request = transfer->requests.emplace_back(MPI_REQUEST_NULL);
      mpi::check(MPI_Isend(data, size_bytes, MPI_BYTE, peer, tag, communicator_, &request), "MPI_Isend");
    };
    post(transfer->sealed.data(), static_cast<int>(transfer->sealed.size()), kEnvelopeTag);
    expect(transfer->sealed.size());
    for (const Part& part : transfer->packet.parts) post_in_pieces(part, post);
  }

  std::vector<Packet> poll(const Landing& landing) override {
    // Dropped outside the locks, since the owners may be the caller's.
    std::vector<std::shared_ptr<Transfer>> sent;
    const std::lock_guard lock(receive_mutex_);
    require_open();
    for (int taken = 0; taken < 64 && take_envelope();) ++taken;
    for (const auto& transfer : take_complete(envelopes_)) open(transfer, landing);
    std::vector<Packet> arrived;
    for (const auto& transfer : take_complete(filling_)) arrived.push_back(std::move(transfer->packet));
    const std::lock_guard sending(send_mutex_);
    sent = take_complete(outgoing_);
    if (outgoing_.empty() && envelopes_.empty() && filling_.empty()) busy_until_ = Clock::time_point();
    return arrived;
  }

  bool busy() override { return Clock::now() < busy_until_.load(); }

  bool flushed() override {
    const std::lock_guard lock(send_mutex_);
    return outgoing_.empty();
  }

  void close(bool clean) override {
    const std::scoped_lock lock(receive_mutex_, send_mutex_);
    if (std::exchange(closed_, true)) return;
    for (Queues* queues : {&outgoing_, &envelopes_, &filling_}) clean = !abandon(*queues) && clean;
    if (clean) mpi::retire(communicator_);
  }

 private:
  void require_open() const {
    if (closed_) throw std::runtime_error("MPI has been finalised, or the agent is closed");
  }

  /// Allows for a link of 100 MB/s. A transfer that takes longer is waiting for its peer, and is not worth a core.
  void expect(std::size_t size_bytes) {
    busy_until_ = std::max(busy_until_.load(), Clock::now()) + (static_cast<std::int64_t>(size_bytes) * 10ns);
  }

  /// MPI counts in `int`.
  template <class Post>
  void post_in_pieces(const Part& part, const Post& post) {
    constexpr std::size_t kPieceBytes = std::size_t{1} << 30;
    for (std::size_t at = 0; at < part.size_bytes; at += kPieceBytes) {
      post(static_cast<std::byte*>(part.data) + at, static_cast<int>(std::min(kPieceBytes, part.size_bytes - at)),
           kPartTag);
    }
    expect(part.size_bytes);
  }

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
    Transfer& transfer = *envelopes_[status.MPI_SOURCE].emplace_back(std::make_shared<Transfer>());
    transfer.packet.peer = status.MPI_SOURCE;
    transfer.sealed.resize(size_bytes);
    MPI_Request& request = transfer.requests.emplace_back(MPI_REQUEST_NULL);
    mpi::check(MPI_Imrecv(transfer.sealed.data(), length, MPI_BYTE, &message, &request), "MPI_Imrecv");
    expect(size_bytes);
    return true;
  }

  void open(const std::shared_ptr<Transfer>& transfer, const Landing& landing) {
    Packet& packet = transfer->packet;
    try {
      packet.envelope = unseal(transfer->sealed);
    } catch (const std::exception& error) {
      reject(packet.peer, error.what());
    }
    filling_[packet.peer].push_back(transfer);
    for (const Description& tensor : packet.envelope.tensors) {
      const std::shared_ptr<void> memory = landing(tensor);
      post_in_pieces(packet.parts.emplace_back(memory.get(), tensor.size_bytes(), memory),
                     [&](void* data, int size_bytes, int tag) {
                       MPI_Request& request = transfer->requests.emplace_back(MPI_REQUEST_NULL);
                       mpi::check(MPI_Irecv(data, size_bytes, MPI_BYTE, packet.peer, tag, communicator_, &request),
                                  "MPI_Irecv");
                     });
    }
  }

  /// Nothing after a bad envelope can be matched to its parts, so there is no going on.
  [[noreturn]] static void reject(int peer, std::string_view cause) {
    throw std::runtime_error(fmt::format("rank {} sent a malformed message: {}", peer, cause));
  }

  MPI_Comm communicator_;
  std::mutex receive_mutex_;
  std::mutex send_mutex_;
  /// Written under both.
  bool closed_ = false;
  Queues outgoing_;
  Queues envelopes_;
  Queues filling_;
  std::atomic<Clock::time_point> busy_until_{};
  std::weak_ptr<Core> core_;
  mpi::BeforeFinalize finalizing_{[this] {
    if (const auto core = core_.lock()) core->shut_down_quietly();
    close(false);
  }};
};

/// What the workers tell each other at start-up.
struct Greeting {
  int protocol = kProtocol;
  std::array<char, rpc::kMostNameBytes + 1> name{};
};

struct Meeting {
  MPI_Comm communicator = MPI_COMM_NULL;
  std::vector<Greeting> greetings;
};

std::shared_ptr<Meeting> meet(MPI_Comm parent, const Context& context, const std::string& name) {
  Greeting own;
  std::ranges::copy(name, own.name.begin());
  auto meeting = std::make_shared<Meeting>();
  meeting->greetings.resize(static_cast<std::size_t>(context.size));
  const Wait wait = context.wait({"start-up"});
  const bool in_time = run_until(wait.deadline(), [=] {
    mpi::check(MPI_Comm_split(parent, 0, 0, &meeting->communicator), "MPI_Comm_split");
    mpi::check(MPI_Comm_set_errhandler(meeting->communicator, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    mpi::check(MPI_Allgather(&own, sizeof own, MPI_BYTE, meeting->greetings.data(), sizeof own, MPI_BYTE,
                             meeting->communicator),
               "MPI_Allgather");
  });
  if (!in_time) mpi::time_out_with_roll_call(parent, wait);
  return meeting;
}

std::vector<std::string> names_from(const std::vector<Greeting>& greetings) {
  std::vector<std::string> names;
  std::map<std::string, int> bearers;
  for (int rank = 0; const Greeting& greeting : greetings) {
    if (greeting.protocol != greetings[0].protocol) {
      throw GroupError(fmt::format("rank {} runs another version of gradsync than rank 0", rank), {rank});
    }
    const std::string& name = names.emplace_back(greeting.name.data());
    if (const auto [first, fresh] = bearers.emplace(name, rank); !fresh && !name.empty()) {
      throw GroupError(fmt::format("rank {} and rank {} are both named {:?}", first->second, rank, name),
                       {first->second, rank});
    }
    ++rank;
  }
  return names;
}

}  // namespace
}  // namespace detail::remote

rpc::Agent rpc::make_agent(MPI_Comm communicator, const AgentOptions& options) {
  using namespace detail;
  const mpi::Place place = mpi::place_in(communicator, "make_agent");
  mpi::require_thread_multiple("make_agent");
  if (options.threads < 1) refuse("make_agent: `threads` must be at least 1, not {}", options.threads);
  if (options.name.size() > kMostNameBytes) refuse("make_agent: the name is longer than {} bytes", kMostNameBytes);
  const Context context = Context::make(place.rank, place.size, Device::host(), options.timeout, {});
  const auto meeting = context.or_fail([&] { return remote::meet(communicator, context, options.name); });
  std::vector<std::string> names = remote::names_from(meeting->greetings);
  auto wire = std::make_unique<remote::MpiWire>(meeting->communicator);
  remote::MpiWire& own = *wire;
  const auto core =
      remote::Core::open(std::move(wire), {place.rank, std::move(names), context.timeout, options.threads});
  own.serve(core);
  return remote::Access::agent(core);
}

}  // namespace gradsync

// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)
