#include "comm/nccl/communicator.hpp"

#include <array>
#include <stdexcept>

#include "comm/cuda/runtime.hpp"

#define GRADSYNC_NCCL_HAS_WINDOWS (NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0))

namespace gradsync::detail::nccl {

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || status == ncclInProgress) return;
  const std::string message = fmt::format("{}: {}", call, ncclGetErrorString(status));
  // A socket that the other end has closed is reported as either.
  if (status == ncclRemoteError || status == ncclSystemError) throw PeerError(message);
  throw std::runtime_error(message);
}

ncclDataType_t nccl_type(DType dtype) {
  static constexpr std::array kTypes{ncclFloat64, ncclFloat32, ncclFloat16, ncclBfloat16,
                                     ncclInt64,   ncclInt32,   ncclUint8};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

Communicator::GroupScope::GroupScope() { check(ncclGroupStart(), "ncclGroupStart"); }

Communicator::GroupScope::~GroupScope() {
  if (open_) ncclGroupEnd();
}

void Communicator::GroupScope::end() {
  open_ = false;
  check(ncclGroupEnd(), "ncclGroupEnd");
}

// On a thread that can be left behind: NCCL_COMM_BLOCKING can make these calls block, as can a borrowed parent.
std::shared_ptr<Communicator> Communicator::create(
    const Context& context, const NcclOptions& settings, Label label,
    std::function<void(Communicator&, ncclConfig_t&, const Wait&)> begin) {
  auto made = std::make_shared<Communicator>();
  made->settings_ = settings;
  const auto start = Clock::now();
  const auto body = [made, context, label, start, begin = std::move(begin)] {
    cuda::adopt_thread(context.device);
    const Wait wait(*context.failure, context.timeout, label, start);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    const NcclOptions& wanted = made->settings_;
    config.blocking = wanted.blocking_launches ? 1 : 0;
    if (wanted.min_ctas > 0) config.minCTAs = wanted.min_ctas;
    // NCCL refuses a least without a most.
    if (wanted.min_ctas > 0 || wanted.max_ctas > 0) config.maxCTAs = wanted.max_ctas > 0 ? wanted.max_ctas : kMostCtas;
    try {
      begin(*made, config, wait);
      if (made->handle_ == nullptr) return;
      made->await_ready(wait);
      made->read_place();
      // If the caller has given up meanwhile, nobody else will release the communicator.
      context.failure->check();
    } catch (...) {
      context.failure->record_current_exception(context.rank);
      // NCCL's own thread may still write the handle.
      keep_forever(made);
      made->abort();
      throw;
    }
  };
  const Wait wait(*context.failure, context.timeout, label, start);
  if (!context.or_fail([&] { return run_until(wait.deadline() + kGrace, body); })) {
    wait.time_out("NCCL has not returned; a rank may be missing");
  }
  return made->handle_ == nullptr ? nullptr : made;
}

std::shared_ptr<Communicator> Communicator::join(const ncclUniqueId& id, const Context& context,
                                                 const NcclOptions& settings) {
  return create(context, settings, {"start-up"},
                [id, rank = context.rank, size = context.size](Communicator& made, ncclConfig_t& config, const Wait&) {
                  check(ncclCommInitRankConfig(&made.handle_, size, id, rank, &config), "ncclCommInitRankConfig");
                });
}

std::shared_ptr<Communicator> Communicator::borrow(ncclComm_t handle, const NcclOptions& settings) {
  auto borrowed = std::make_shared<Communicator>();
  borrowed->settings_ = settings;
  borrowed->handle_ = handle;
  borrowed->read_place();
  return borrowed;
}

std::shared_ptr<Communicator> Communicator::split(const std::shared_ptr<Communicator>& parent, int color, int key,
                                                  const Context& context, Label label) {
  return create(context, parent->settings_, label, [=](Communicator& made, ncclConfig_t& config, const Wait& wait) {
    {
      const std::lock_guard lock(parent->mutex_);
      wait.failure().check();
      check(ncclCommSplit(parent->handle_, color < 0 ? NCCL_SPLIT_NOCOLOR : color, key, &made.handle_, &config),
            "ncclCommSplit");
    }
    // The call says success while it is still running. The handle is there once the parent is ready again.
    parent->await_ready(wait);
    if (color >= 0 && made.handle_ == nullptr) wait.fail("ncclCommSplit gave no communicator");
  });
}

void Communicator::read_place() {
  check(ncclCommUserRank(handle_, &rank_), "ncclCommUserRank");
  check(ncclCommCount(handle_, &size_), "ncclCommCount");
}

bool Communicator::ready_locked() {
  if (handle_ == nullptr) return false;
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(handle_, &state), "ncclCommGetAsyncError");
  check(state, "NCCL");
  return state == ncclSuccess;
}

void Communicator::await_ready(const Wait& wait) {
  const bool in_time = wait.until([&] {
    const std::lock_guard lock(mutex_);
    return ready_locked();
  });
  if (!in_time) wait.time_out("NCCL is still waiting to connect to other ranks");
}

std::shared_ptr<void> Communicator::allocate_window([[maybe_unused]] std::size_t size_bytes,
                                                    [[maybe_unused]] const Context& context) {
#if GRADSYNC_NCCL_HAS_WINDOWS
  // Before NCCL 2.29.7 the kernels for symmetric windows ignore an abort, so a lost rank would hang the device for
  // good.
  int version = 0;
  check(ncclGetVersion(&version), "ncclGetVersion");
  if (!settings_.register_memory || size_ == 1 || version < NCCL_VERSION(2, 29, 7)) return nullptr;
  size_bytes = round_up(size_bytes, NCCL_WIN_REQUIRED_ALIGNMENT);
  void* data = nullptr;
  check(ncclMemAlloc(&data, size_bytes), fmt::format("ncclMemAlloc of {} bytes", size_bytes).c_str());
  // Unlike cudaFree, ncclMemFree does not wait for kernels that still use the memory.
  const auto release = [](void* memory) {
    const cudaError_t status = cudaDeviceSynchronize();
    ncclMemFree(memory);
    return status;
  };
  Window& window = windows_.emplace_back(cuda::own(data, release, context.device, context.timeout));
  const Wait wait = context.wait({"making a Reducer"});
  {
    const std::lock_guard lock(mutex_);
    wait.failure().check();
    // Where the topology has no symmetric memory, NCCL makes this an ordinary registration.
    check(ncclCommWindowRegister(handle_, data, size_bytes, reinterpret_cast<ncclWindow_t*>(&window.handle),
                                 NCCL_WIN_COLL_SYMMETRIC),
          "ncclCommWindowRegister");
  }
  await_ready(wait);
  return window.memory;
#else
  return nullptr;
#endif
}

void Communicator::check_health() {
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) ready_locked();
}

void Communicator::abort() {
  ncclComm_t handle = nullptr;
  {
    const std::lock_guard lock(mutex_);
    handle = std::exchange(handle_, nullptr);
  }
  if (handle != nullptr) ncclCommAbort(handle);
}

void Communicator::shut_down(const Wait& wait) {
  std::unique_lock lock(mutex_);
#if GRADSYNC_NCCL_HAS_WINDOWS
  for (const Window& window : windows_) {
    check(ncclCommWindowDeregister(handle_, static_cast<ncclWindow_t>(window.handle)), "ncclCommWindowDeregister");
  }
#endif
  check(ncclCommFinalize(handle_), "ncclCommFinalize");
  lock.unlock();
  await_ready(wait);
  lock.lock();
  ncclComm_t handle = std::exchange(handle_, nullptr);
  lock.unlock();
  if (handle != nullptr) check(ncclCommDestroy(handle), "ncclCommDestroy");
}

}  // namespace gradsync::detail::nccl
