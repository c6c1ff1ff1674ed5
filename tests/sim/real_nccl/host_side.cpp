// Implements `HostSide` with NVIDIA's library, which validates each call, connects, allocates and blocks as it would on
// a GPU host. Its kernels do not run, so the simulator still moves the data.
#include "tests/sim/host_side.hpp"

#include <optional>
#include <utility>

#include "tests/sim/memory.hpp"
#include "tests/sim/real_nccl/allocations.hpp"
#include "tests/sim/real_nccl/loader.hpp"
#include "tests/sim/state.hpp"

namespace gradsync::sim {
namespace {

ncclResult_t issue(const Operation& operation, ncclComm_t handle, cudaStream_t stream) {
  using Kind = Operation::Kind;
  const auto& [kind, from, to, count, type, op, peer] = operation;
  switch (kind) {
    case Kind::all_reduce: return GRADSYNC_REAL(ncclAllReduce)(from, to, count, type, op, handle, stream);
    case Kind::reduce_scatter: return GRADSYNC_REAL(ncclReduceScatter)(from, to, count, type, op, handle, stream);
    case Kind::all_gather: return GRADSYNC_REAL(ncclAllGather)(from, to, count, type, handle, stream);
    case Kind::broadcast: return GRADSYNC_REAL(ncclBroadcast)(from, to, count, type, peer, handle, stream);
    case Kind::reduce: return GRADSYNC_REAL(ncclReduce)(from, to, count, type, op, peer, handle, stream);
    case Kind::send: return GRADSYNC_REAL(ncclSend)(from, count, type, peer, handle, stream);
    case Kind::receive: return GRADSYNC_REAL(ncclRecv)(to, count, type, peer, handle, stream);
  }
  return ncclInternalError;
}

class RealHostSide final : public HostSide {
 public:
  ncclResult_t state() override {
    ncclResult_t now = ncclSuccess;
    if (handle_ != nullptr) GRADSYNC_REAL(ncclCommGetAsyncError)(handle_, &now);
    if (now != ncclInProgress) count_connection();
    return now;
  }

  // If the call fails, ncclGroupEnd in `finish_init` returns the error.
  void begin_init(int size, const ncclUniqueId& id, int rank, ncclConfig_t* config) override {
    GRADSYNC_REAL(ncclGroupStart)();
    GRADSYNC_REAL(ncclCommInitRankConfig)(&handle_, size, id, rank, config);
  }

  ncclResult_t finish_init() override { return GRADSYNC_REAL(ncclGroupEnd)(); }

  ncclResult_t launch(std::vector<Operation>& operations, cudaStream_t stream) override {
    group_ = {simulated_host::buffers_made(device_), !on_library_thread()};
    if (operations.size() == 1) return issue(operations.front(), handle_, stream);
    open_group(operations, stream);
    return GRADSYNC_REAL(ncclGroupEnd)();
  }

  ncclResult_t simulate(const std::vector<Operation>& operations, cudaStream_t stream, ncclSimInfo_t* info) override {
    group_ = {simulated_host::buffers_made(device_), false};
    open_group(operations, stream);
    return GRADSYNC_REAL(ncclGroupSimulateEnd)(info);
  }

  ncclResult_t split(int color, int key, ncclConfig_t* config) override {
    return GRADSYNC_REAL(ncclCommSplit)(handle_, color, key, &child_, config);
  }

  Child take_child() override {
    if (child_ == nullptr) return {};
    Child child;
    GRADSYNC_REAL(ncclCommUserRank)(child_, &child.rank);
    GRADSYNC_REAL(ncclCommCount)(child_, &child.size);
    auto host_side = std::make_unique<RealHostSide>();
    host_side->device_ = device_;
    host_side->handle_ = std::exchange(child_, nullptr);
    child.host_side = std::move(host_side);
    return child;
  }

  ncclResult_t register_window(void* data, std::size_t size_bytes, ncclWindow_t* window, int flags) override {
    return GRADSYNC_REAL(ncclCommWindowRegister)(handle_, data, size_bytes, window, flags);
  }

  ncclResult_t deregister_window(ncclWindow_t window) override {
    return GRADSYNC_REAL(ncclCommWindowDeregister)(handle_, window);
  }

  ncclResult_t finalize() override { return GRADSYNC_REAL(ncclCommFinalize)(handle_); }
  ncclResult_t destroy() override { return GRADSYNC_REAL(ncclCommDestroy)(handle_); }

  // The NCCL group that this opens stays open until `finish_abort`.
  void set_abort_flag() override {
    if (!abort_has_two_steps()) return;
    GRADSYNC_REAL(ncclGroupStart)();
    GRADSYNC_REAL(ncclCommAbort)(handle_);
  }

  void finish_abort() override {
    abort_has_two_steps() ? GRADSYNC_REAL(ncclGroupEnd)() : GRADSYNC_REAL(ncclCommAbort)(handle_);
  }

 private:
  struct Group {
    std::uint64_t buffers_before;
    bool is_inline;
  };

  /// Starts an NCCL group and issues the operations. The call that ends the group returns any error.
  void open_group(const std::vector<Operation>& operations, cudaStream_t stream) {
    GRADSYNC_REAL(ncclGroupStart)();
    for (const Operation& operation : operations) issue(operation, handle_, stream);
  }

  void count_connection() {
    const std::optional<Group> ended = std::exchange(group_, std::nullopt);
    if (!ended || ended->buffers_before == simulated_host::buffers_made(device_)) return;
    count(device_, &Counts::connections);
    if (ended->is_inline) count(device_, &Counts::inline_connections);
  }

  int device_ = current_device();
  /// These are NVIDIA's communicators, and share only a type name with the simulator's. NCCL's threads may write to
  /// them while a call is running.
  ncclComm_t handle_ = nullptr;
  ncclComm_t child_ = nullptr;
  /// The group of operations that is in progress.
  std::optional<Group> group_;
};

}  // namespace

bool real_nccl() { return true; }

std::unique_ptr<HostSide> library::make_host_side() { return std::make_unique<RealHostSide>(); }

int library::version() {
  int code = 0;
  GRADSYNC_REAL(ncclGetVersion)(&code);
  return code;
}

const char* library::error_string(ncclResult_t result) { return GRADSYNC_REAL(ncclGetErrorString)(result); }
const char* library::last_error() { return GRADSYNC_REAL(ncclGetLastError)(nullptr); }
ncclResult_t library::get_unique_id(ncclUniqueId* id) { return GRADSYNC_REAL(ncclGetUniqueId)(id); }

ncclResult_t library::allocate(void** data, std::size_t size_bytes) {
  const simulated_host::ForTheCaller scope;
  const ncclResult_t status = GRADSYNC_REAL(ncclMemAlloc)(data, size_bytes);
  if (status == ncclSuccess && *data != nullptr) adopt(*data, size_bytes, Memory::device);
  return status;
}

ncclResult_t library::release(void* data) {
  if (data != nullptr) disown(data);
  return GRADSYNC_REAL(ncclMemFree)(data);
}

}  // namespace gradsync::sim
