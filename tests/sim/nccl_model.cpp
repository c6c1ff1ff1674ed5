// A model of NCCL's host side, with the ways in which the real library blocks or goes wrong.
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

// What NCCL 2.28.9 takes from an H100.
constexpr std::int64_t kCommunicatorBytes = std::int64_t{524} << 20;
constexpr std::int64_t kPeerConnectionBytes = std::int64_t{192} << 20;

std::atomic<const char*> last_message = "";

/// What one rank tells the others outside any kernel.
struct Notice {
  std::atomic<std::size_t> host;
  std::atomic<int> device;
  // The connections that it has asked for, one bit for each algorithm or peer.
  std::atomic<std::uint64_t> collectives;
  std::atomic<std::uint64_t> sends;
  std::atomic<std::uint64_t> receives;
  // How many of each it has entered.
  std::atomic<std::uint64_t> barriers;
  std::atomic<std::uint64_t> registrations;
  std::atomic<std::uint64_t> splits;
  /// Alternate splits use alternate places, since a rank can be one split ahead of another.
  std::array<std::atomic<int>, 2> colors;
  std::array<std::atomic<int>, 2> keys;
};

std::uint64_t bit(int index) { return std::uint64_t{1} << index; }

/// Stands for the algorithm, which NCCL picks by the kind of collective, the reduction and the size.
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
    if (status == ncclInProgress && aborted_ && heeds_abort_) status = ncclInternalError;
    if (status != ncclInProgress) pending_ = nullptr;
    return status;
  }

  void begin_init(int size, const ncclUniqueId& id, int rank, ncclConfig_t* /*config*/) override {
    std::uint64_t number = 0;
    std::memcpy(&number, id.internal, sizeof(number));
    attach(number, rank, size);
  }

  ncclResult_t finish_init() override {
    board_->join();
    return begin([this] {
      if (!board_->all_joined()) return ncclInProgress;
      if (!reject_shared_gpus || !shares_a_gpu()) return ncclSuccess;
      last_message = "Duplicate GPU detected : two ranks are on one CUDA device";
      return ncclInvalidUsage;
    });
  }

  ncclResult_t launch(std::vector<Operation>& operations, cudaStream_t /*stream*/) override {
    // NCCL 2.30.7 launches an invalid kernel for these, and reports success.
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
      // Where the symmetric kernels do not cover a window, NCCL spins for all ranks without looking at its abort flag.
      heeds_abort_ = false;
      return all_reached(&Notice::barriers) ? ncclSuccess : ncclInProgress;
    });
  }

  ncclResult_t simulate(const std::vector<Operation>& operations, cudaStream_t /*stream*/,
                        ncclSimInfo_t* /*info*/) override {
    connect(operations);
    return begin([this] { return connected() ? ncclSuccess : ncclInProgress; });
  }

  ncclResult_t split(int color, int key, ncclConfig_t* /*config*/) override {
    const std::size_t place = own().splits % 2;
    own().colors.at(place) = color;
    own().keys.at(place) = key;
    ++own().splits;
    return begin([=, this] {
      if (!all_reached(&Notice::splits)) return ncclInProgress;
      if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
      if (!child_) make_child(place, color, key);
      return child_->board_->all_joined() ? ncclSuccess : ncclInProgress;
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
      if (!all_reached(&Notice::registrations)) return ncclInProgress;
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
    board_->leave();
    while (!board_->all_left()) nap();
    return ncclSuccess;
  }

  void set_abort_flag() override { aborted_ = true; }

  void finish_abort() override {
    while (state() == ncclInProgress) nap();
    if (board_) board_->leave();
  }

 private:
  ncclResult_t begin(std::function<ncclResult_t()> progress) {
    pending_ = std::move(progress);
    heeds_abort_ = true;
    return ncclInProgress;
  }

  void attach(std::uint64_t id, int rank, int size) {
    id_ = id;
    rank_ = rank;
    size_ = size;
    board_ = std::make_unique<SharedFile>("simulated-nccl-host-" + std::to_string(id), size,
                                          static_cast<std::size_t>(size) * sizeof(Notice));
    const char* host = std::getenv("NCCL_HOSTID");
    own().host = std::hash<std::string_view>()(host == nullptr ? "" : host);
    own().device = device_;
    take_memory(kCommunicatorBytes);
  }

  void make_child(std::size_t place, int color, int key) {
    int rank = 0;
    int size = 0;
    for (int peer = 0; peer < size_; ++peer) {
      if (notice(peer).colors.at(place) != color) continue;
      ++size;
      if (std::pair(notice(peer).keys.at(place).load(), peer) < std::pair(key, rank_)) ++rank;
    }
    child_ = std::make_unique<Model>();
    child_->device_ = device_;
    child_->attach(id_of_child(id_, own().splits, color), rank, size);
    child_->board_->join();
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
      const Notice& other = notice(peer);
      if ((own().collectives & ~other.collectives) != 0) return false;
      if ((own().sends & bit(peer)) != 0 && (other.receives & bit(rank_)) == 0) return false;
      if ((own().receives & bit(peer)) != 0 && (other.sends & bit(rank_)) == 0) return false;
    }
    return true;
  }

  [[nodiscard]] bool all_reached(std::atomic<std::uint64_t> Notice::* counter) const {
    return std::ranges::all_of(notices(), [&](const Notice& other) { return other.*counter >= own().*counter; });
  }

  [[nodiscard]] bool spans_hosts() const {
    return std::ranges::any_of(notices(), [&](const Notice& other) { return other.host != own().host; });
  }

  [[nodiscard]] bool shares_a_gpu() const {
    return std::ranges::any_of(notices(), [&](const Notice& one) {
      const auto same_gpu = [&](const Notice& other) { return other.host == one.host && other.device == one.device; };
      return std::ranges::count_if(notices(), same_gpu) > 1;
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

  [[nodiscard]] std::span<Notice> notices() const {
    return {static_cast<Notice*>(board_->data()), static_cast<std::size_t>(size_)};
  }
  [[nodiscard]] Notice& notice(int rank) const { return notices()[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] Notice& own() const { return notice(rank_); }

  int device_ = current_device();
  std::uint64_t id_ = 0;
  int rank_ = 0;
  int size_ = 0;
  std::unique_ptr<SharedFile> board_;
  std::int64_t device_bytes_ = 0;
  std::vector<std::span<const std::byte>> windows_;
  std::unique_ptr<Model> child_;
  /// Gets on with the call that is in progress, and says how it stands.
  std::function<ncclResult_t()> pending_;
  bool heeds_abort_ = true;
  std::atomic<bool> aborted_ = false;
};

/// The environment can be changed safely only before there are other threads.
[[gnu::constructor]] void pose_before_main() { pose_as_host(); }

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
