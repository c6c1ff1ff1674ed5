// Models NCCL's host side: which calls block until the other ranks make them, lazy connections, the device memory that
// NCCL takes, and the known faults of symmetric windows. Ranks see each other's progress in a shared file. NCCL's
// sockets, topology search and tuning are not modelled.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <string_view>
#include <utility>

#include "tests/sim/fabric.hpp"
#include "tests/sim/host_side.hpp"
#include "tests/sim/hosts.hpp"
#include "tests/sim/memory.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim {
namespace {

// The device memory that NCCL 2.28.9 allocates on an H100.
constexpr std::int64_t kCommunicatorBytes = std::int64_t{524} << 20;
constexpr std::int64_t kPeerConnectionBytes = std::int64_t{192} << 20;

std::atomic<const char*> last_message = "";

/// The state that one rank publishes to the others, in place of NCCL's bootstrap messages.
struct RankState {
  std::atomic<std::size_t> host;
  std::atomic<int> device;
  // The connections that the rank has requested, with one bit for each algorithm or peer.
  std::atomic<std::uint64_t> collectives;
  std::atomic<std::uint64_t> sends;
  std::atomic<std::uint64_t> receives;
  // How many barriers, window registrations and splits the rank has entered.
  std::atomic<std::uint64_t> barriers;
  std::atomic<std::uint64_t> registrations;
  std::atomic<std::uint64_t> splits;
  /// Consecutive splits alternate between the two slots, because a rank can be one split ahead of another.
  std::array<std::atomic<int>, 2> colors;
  std::array<std::atomic<int>, 2> keys;
};

std::uint64_t bit(int index) { return std::uint64_t{1} << index; }

/// Returns a bit that stands for the algorithm, which NCCL picks by the kind of collective, the reduction and the size.
std::uint64_t algorithm_of(const Operation& operation, int world_size) {
  const std::size_t size_bytes = operation.size_bytes(world_size);
  const int size_class = (size_bytes >= (64U << 10) ? 1 : 0) + (size_bytes >= (4U << 20) ? 1 : 0);
  return bit((static_cast<int>(operation.kind) * 6) + (operation.op == ncclAvg ? 3 : 0) + size_class);
}

class Model final : public HostSide {
 public:
  ~Model() override { count(device_, &Counts::nccl_device_bytes, -device_bytes_); }

  ncclResult_t state() override {
    if (!pending_) return ncclSuccess;
    ncclResult_t status = pending_();
    if (status == ncclInProgress && aborted_ && abortable_) status = ncclInternalError;
    if (status != ncclInProgress) pending_ = nullptr;
    return status;
  }

  void begin_init(int size, const ncclUniqueId& id, int rank, ncclConfig_t* /*config*/) override {
    std::uint64_t number = 0;
    std::memcpy(&number, id.internal, sizeof(number));
    attach(number, rank, size);
  }

  ncclResult_t finish_init() override {
    shared_->join();
    return begin([this] {
      if (!shared_->all_joined()) return ncclInProgress;
      if (!reject_shared_gpus || !shares_a_gpu()) return ncclSuccess;
      last_message = "Duplicate GPU detected : two ranks are on one CUDA device";
      return ncclInvalidUsage;
    });
  }

  ncclResult_t launch(std::vector<Operation>& operations, cudaStream_t /*stream*/) override {
    // For ncclAvg on a window, NCCL 2.30.7 launches an invalid kernel and reports success.
    std::erase_if(operations, [&](const Operation& each) { return each.op == ncclAvg && on_window(each); });
    const int made = connect(operations);
    if (!on_library_thread()) count(device_, &Counts::inline_connections, made);
    const bool has_barrier = std::ranges::any_of(operations, [&](const Operation& each) {
      return on_window(each) && (each.type == ncclFloat64 || spans_hosts());
    });
    if (made == 0 && !has_barrier) return ncclSuccess;
    if (has_barrier) ++own().barriers;
    return begin([this] {
      if (!connected()) return ncclInProgress;
      // If the symmetric kernels cannot handle a collective on a window, NCCL waits for all ranks and ignores its abort
      // flag.
      abortable_ = false;
      return all_reached(&RankState::barriers) ? ncclSuccess : ncclInProgress;
    });
  }

  ncclResult_t simulate(const std::vector<Operation>& operations, cudaStream_t /*stream*/,
                        ncclSimInfo_t* /*info*/) override {
    connect(operations);
    return begin([this] { return connected() ? ncclSuccess : ncclInProgress; });
  }

  ncclResult_t split(int color, int key, ncclConfig_t* /*config*/) override {
    const std::size_t slot = own().splits % 2;
    own().colors.at(slot) = color;
    own().keys.at(slot) = key;
    ++own().splits;
    return begin([=, this] {
      if (!all_reached(&RankState::splits)) return ncclInProgress;
      if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
      if (!child_) make_child(slot, color, key);
      return child_->shared_->all_joined() ? ncclSuccess : ncclInProgress;
    });
  }

  Child take_child() override {
    if (!child_) return {};
    const int rank = child_->rank_;
    const int size = child_->size_;
    return {std::move(child_), rank, size};
  }

  ncclResult_t register_window(void* data, std::size_t size_bytes, ncclWindow_t* window, int /*flags*/) override {
    *window = nullptr;
    if (!symmetric_memory) return ncclSuccess;
    ++own().registrations;
    return begin([=, this] {
      if (!all_reached(&RankState::registrations)) return ncclInProgress;
      windows_.emplace_back(static_cast<const std::byte*>(data), size_bytes);
      *window = static_cast<ncclWindow_t>(data);
      return ncclSuccess;
    });
  }

  ncclResult_t deregister_window(ncclWindow_t window) override {
    std::erase_if(windows_, [&](const auto& range) { return range.data() == static_cast<void*>(window); });
    return ncclSuccess;
  }

  ncclResult_t finalize() override { return ncclSuccess; }

  ncclResult_t destroy() override {
    shared_->leave();
    while (!shared_->all_left()) nap();
    return ncclSuccess;
  }

  void set_abort_flag() override { aborted_ = true; }

  void finish_abort() override {
    while (state() == ncclInProgress) nap();
    if (shared_) shared_->leave();
  }

 private:
  ncclResult_t begin(std::function<ncclResult_t()> progress) {
    pending_ = std::move(progress);
    abortable_ = true;
    return ncclInProgress;
  }

  void attach(std::uint64_t id, int rank, int size) {
    id_ = id;
    rank_ = rank;
    size_ = size;
    shared_ = std::make_unique<SharedFile>("simulated-nccl-host-" + std::to_string(id), size,
                                           static_cast<std::size_t>(size) * sizeof(RankState));
    const char* host = std::getenv("NCCL_HOSTID");
    own().host = std::hash<std::string_view>()(host == nullptr ? "" : host);
    own().device = device_;
    take_memory(kCommunicatorBytes);
  }

  void make_child(std::size_t slot, int color, int key) {
    int rank = 0;
    int size = 0;
    for (int peer = 0; peer < size_; ++peer) {
      if (rank_state(peer).colors.at(slot) != color) continue;
      ++size;
      if (std::pair(rank_state(peer).keys.at(slot).load(), peer) < std::pair(key, rank_)) ++rank;
    }
    child_ = std::make_unique<Model>();
    child_->device_ = device_;
    child_->attach(id_of_child(id_, own().splits, color), rank, size);
    child_->shared_->join();
  }

  /// Announces the connections that `operations` need, and returns how many of them are new.
  int connect(const std::vector<Operation>& operations) {
    int made = 0;
    for (const Operation& operation : operations) {
      if (operation.is_collective()) {
        if (size_ > 1 && operation.count > 0 && add(own().collectives, algorithm_of(operation, size_))) ++made;
      } else if (operation.peer != rank_ &&
                 add(operation.kind == Operation::Kind::send ? own().sends : own().receives, bit(operation.peer))) {
        take_memory(kPeerConnectionBytes);
        ++made;
      }
    }
    count(device_, &Counts::connections, made);
    return made;
  }

  static bool add(std::atomic<std::uint64_t>& set, std::uint64_t member) {
    return (set.fetch_or(member) & member) == 0;
  }

  [[nodiscard]] bool connected() const {
    for (int peer = 0; peer < size_; ++peer) {
      const RankState& other = rank_state(peer);
      if ((own().collectives & ~other.collectives) != 0) return false;
      if ((own().sends & bit(peer)) != 0 && (other.receives & bit(rank_)) == 0) return false;
      if ((own().receives & bit(peer)) != 0 && (other.sends & bit(rank_)) == 0) return false;
    }
    return true;
  }

  [[nodiscard]] bool all_reached(std::atomic<std::uint64_t> RankState::* counter) const {
    return std::ranges::all_of(rank_states(), [&](const RankState& other) { return other.*counter >= own().*counter; });
  }

  [[nodiscard]] bool spans_hosts() const {
    return std::ranges::any_of(rank_states(), [&](const RankState& other) { return other.host != own().host; });
  }

  [[nodiscard]] bool shares_a_gpu() const {
    return std::ranges::any_of(rank_states(), [&](const RankState& one) {
      const auto same_gpu = [&](const RankState& other) {
        return other.host == one.host && other.device == one.device;
      };
      return std::ranges::count_if(rank_states(), same_gpu) > 1;
    });
  }

  [[nodiscard]] bool on_window(const Operation& operation) const {
    return operation.is_collective() && std::ranges::any_of(windows_, [&](const auto& range) {
             return holds(range, operation.from) || holds(range, operation.to);
           });
  }

  void take_memory(std::int64_t size_bytes) {
    device_bytes_ += size_bytes;
    count(device_, &Counts::nccl_device_bytes, size_bytes);
  }

  [[nodiscard]] std::span<RankState> rank_states() const {
    return {static_cast<RankState*>(shared_->data()), static_cast<std::size_t>(size_)};
  }
  [[nodiscard]] RankState& rank_state(int rank) const { return rank_states()[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] RankState& own() const { return rank_state(rank_); }

  int device_ = current_device();
  std::uint64_t id_ = 0;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<SharedFile> shared_;
  std::int64_t device_bytes_ = 0;
  std::vector<std::span<const std::byte>> windows_;
  std::unique_ptr<Model> child_;
  /// Advances the call that is in progress, and returns its status.
  std::function<ncclResult_t()> pending_;
  bool abortable_ = true;
  std::atomic<bool> aborted_ = false;
};

/// This runs before `main`, because the environment can be changed safely only while there is one thread.
[[gnu::constructor]] void set_host_id_before_main() { set_host_id(); }

}  // namespace

bool real_nccl() { return false; }

std::unique_ptr<HostSide> library::make_host_side() { return std::make_unique<Model>(); }

int library::version() { return nccl_version; }

const char* library::error_string(ncclResult_t result) {
  switch (result) {
    case ncclSystemError: return "unhandled system error";
    case ncclInternalError: return "internal error";
    case ncclRemoteError: return "remote process exited or there was a network error";
    case ncclInvalidArgument: return "invalid argument";
    case ncclInvalidUsage: return "invalid usage";
    default: return "simulated error";
  }
}

const char* library::last_error() { return last_message; }

ncclResult_t library::get_unique_id(ncclUniqueId* id) {
  std::random_device random;
  for (char& byte : id->internal) byte = static_cast<char>(random());
  return ncclSuccess;
}

ncclResult_t library::allocate(void** data, std::size_t size_bytes) {
  *data = sim::allocate(size_bytes, Memory::device);
  return *data == nullptr ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t library::release(void* data) {
  sim::release(data, false);
  return ncclSuccess;
}

}  // namespace gradsync::sim
