#include "comm/nccl/communicator.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <future>

#include "comm/base/background_call.hpp"
#include "comm/device/cuda/runtime.hpp"

namespace gradsync::detail::nccl {
namespace {

constexpr const char* kNotConnected = "NCCL is still waiting to connect to other ranks";

bool is_ready(ncclComm_t handle) {
  ncclResult_t state = ncclSuccess;
  check(api().ncclCommGetAsyncError(handle, &state), "ncclCommGetAsyncError");
  check(state, "NCCL");
  return state == ncclSuccess;
}

}  // namespace

Communicator::Communicator(NcclOptions settings) : settings_(std::move(settings)) {
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  blocking_ = forced == nullptr || std::string_view(forced) != "0";
}

ncclConfig_t Communicator::config() const {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  if (settings_.min_ctas > 0) config.minCTAs = settings_.min_ctas;
  // NCCL rejects minCTAs unless maxCTAs is set too.
  if (settings_.min_ctas > 0 || settings_.max_ctas > 0)
    config.maxCTAs = settings_.max_ctas > 0 ? settings_.max_ctas : kMostCtas;
  return config;
}

template <class Body>
void Communicator::call_nccl(const Wait& wait, Body call) {
  const std::lock_guard lock(call_mutex_);
  ncclComm_t handle = handle_;
  // An abort records the group's failure before it clears `handle_`, so if this check passes, `handle` was not null.
  wait.failure().check();
  call(handle);
  if (!blocking_) await_ready(handle, wait);
}

void Communicator::await_ready(ncclComm_t handle, const Wait& wait) {
  try {
    if (!wait.until([&] { return is_ready(handle); })) wait.time_out(kNotConnected);
  } catch (...) {
    job_abandoned_ = true;
    throw;
  }
}

void Communicator::run_in_background(const Context& context, const Wait& wait, std::function<void(const Wait&)> call) {
  // `wait` holds a reference to the `Failure`, so the thread captures `failure` to keep it alive.
  const auto task = std::make_shared<std::packaged_task<void()>>(
      [call = std::move(call), wait, failure = context.failure, device = context.device] {
        cuda::adopt_thread(device);
        call(wait);
      });
  std::future<void> result = task->get_future();
  BackgroundCall running([task, self = shared_from_this()] {
    pthread_setname_np(pthread_self(), "gradsync-nccl");
    (*task)();
    // NCCL up to 2.26 keeps a non-blocking call's state in thread-local storage, so the thread stays until the abort.
    self->job_abandoned_.wait(true);
  });
  const auto ended = [&] { return result.wait_for(std::chrono::seconds(0)) == std::future_status::ready; };
  if (!wait.until(ended)) wait.time_out(kNotConnected);
  result.get();
  if (!job_abandoned_) running.join();
}

void Communicator::start(const std::shared_ptr<Communicator>& made, const Context& context, Label label,
                         std::function<void(const Wait&)> make) {
  const Device device = context.device;
  try {
    run_in_background(context, context.wait(label), [made, device, make = std::move(make)](const Wait& wait) {
      make(wait);
      // If the caller timed out before the handle existed, its abort did nothing, so this thread must abort.
      if (wait.failure().happened()) made->abort(device);
      wait.failure().check();
    });
    if (made->handle_ != nullptr) made->query_rank_and_size();
  } catch (...) {
    context.failure->record_current_exception(context.rank);
    // NCCL's own thread may still write the handle.
    keep_forever(made);
    std::ignore = run_until(Clock::now() + kGrace, [made, device] { made->abort(device); });
    throw;
  }
}

std::shared_ptr<Communicator> Communicator::join(const ncclUniqueId& id, const Context& context,
                                                 const NcclOptions& settings) {
  auto made = std::make_shared<Communicator>(settings);
  made->start(made, context, {"start-up"}, [=, rank = context.rank, size = context.size](const Wait& wait) {
    const std::lock_guard lock(made->call_mutex_);
    ncclConfig_t config = made->config();
    // Within a group the call gives the handle at once and the group's end blocks, so start-up can be aborted.
    GroupScope group;
    check(api().ncclCommInitRankConfig(&made->created_, size, id, rank, &config), "ncclCommInitRankConfig");
    made->handle_ = made->created_;
    group.end("ncclCommInitRankConfig");
    if (!made->blocking_) made->await_ready(made->created_, wait);
  });
  return made;
}

std::shared_ptr<Communicator> Communicator::borrow(ncclComm_t handle, const NcclOptions& settings) {
  auto borrowed = std::make_shared<Communicator>(settings);
  // NCCL has no call that tells whether a communicator is blocking, and polling a blocking one does no harm.
  borrowed->blocking_ = false;
  borrowed->handle_ = handle;
  borrowed->query_rank_and_size();
  return borrowed;
}

std::shared_ptr<Communicator> Communicator::split(int color, int key, const Context& context, Label label) {
  auto made = std::make_shared<Communicator>(settings_);
  start(made, context, label, [=, this](const Wait& wait) {
    ncclConfig_t config = made->config();
    call_nccl(wait, [&](ncclComm_t handle) {
      check(api().ncclCommSplit(handle, color < 0 ? NCCL_SPLIT_NOCOLOR : color, key, &made->created_, &config),
            "ncclCommSplit");
    });
    if (color >= 0 && made->created_ == nullptr) wait.fail("ncclCommSplit gave no communicator");
    made->handle_ = made->created_;
  });
  return color < 0 ? nullptr : made;
}

void Communicator::query_rank_and_size() {
  check(api().ncclCommUserRank(handle_, &rank_), "ncclCommUserRank");
  check(api().ncclCommCount(handle_, &size_), "ncclCommCount");
}

void Communicator::launch(std::span<const Call> calls, cudaStream_t stream, bool may_block, const Context& context,
                          const Wait& wait) {
  const auto launch_here = [this, stream](std::span<const Call> group, const Wait& own_wait) {
    call_nccl(own_wait, [&](ncclComm_t handle) { launch_group(group, handle, stream); });
  };
  if (settings_.blocking_launches || size_ == 1) return launch_here(calls, wait);
  const std::uint64_t key = connection_key(calls);
  if (!may_block && connected_.contains(key)) return launch_here(calls, wait);
  run_in_background(context, wait, [launch_here, copy = std::vector(calls.begin(), calls.end())](const Wait& own_wait) {
    launch_here(copy, own_wait);
  });
  // The cache is bounded, because a program may keep launching lists of calls that it has not launched before.
  constexpr std::size_t kMostKeys = 65536;
  if (connected_.size() == kMostKeys) connected_.clear();
  connected_.insert(key);
}

void Communicator::connect(std::span<const Call> calls, cudaStream_t stream, const Context& context, const Wait& wait) {
  if (!blocking_ || !can_connect_ahead() || std::ranges::all_of(calls, &Call::is_point_to_point)) return;
  // A key in `connected_` is not skipped here: it covers a range of sizes, within which NCCL may change its algorithm.
  run_in_background(context, wait,
                    [this, stream, copy = std::vector(calls.begin(), calls.end())](const Wait& own_wait) {
                      call_nccl(own_wait, [&](ncclComm_t handle) { connect_group(copy, handle, stream); });
                    });
  if (std::ranges::none_of(calls, &Call::is_point_to_point)) connected_.insert(connection_key(calls));
}

std::shared_ptr<void> Communicator::open_window(std::size_t size_bytes, const Context& context, const Wait& wait) {
  // Unlike cudaFree, ncclMemFree does not wait for kernels that still use the memory.
  const auto release = [](void* memory) {
    const cudaError_t status = cudaDeviceSynchronize();
    free_for_window(memory);
    return status;
  };
  Window& window =
      windows_.emplace_back(cuda::own(allocate_for_window(size_bytes), release, context.device, context.timeout),
                            size_bytes, windows_opened_++);
  run_in_background(context, wait, [this, &window](const Wait& own_wait) {
    call_nccl(own_wait, [&](ncclComm_t handle) {
      register_window(handle, window.memory.get(), window.size_bytes, &window.handle);
    });
  });
  auto memory = window.memory;
  if (window.handle == nullptr) windows_.pop_back();
  return memory;
}

void Communicator::close_window(const void* data, const Context& context, const Wait& wait) {
  const auto window = std::ranges::find(windows_, data, [](const Window& known) { return known.memory.get(); });
  if (window == windows_.end()) return;
  run_in_background(context, wait, [this, window](const Wait& own_wait) {
    call_nccl(own_wait, [&](ncclComm_t handle) { deregister_window(handle, window->handle); });
  });
  windows_.erase(window);
}

std::optional<Communicator::WindowOffset> Communicator::find_in_window(const void* data) const {
  for (const Window& window : windows_) {
    const auto offset = reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(window.memory.get());
    if (offset < window.size_bytes) return WindowOffset{window.number, offset};
  }
  return std::nullopt;
}

void Communicator::check_health() {
  const std::unique_lock lock(call_mutex_, std::try_to_lock);
  if (ncclComm_t handle = handle_; lock && handle != nullptr) is_ready(handle);
}

// From 2.22 on, ncclCommAbort within a group only sets the flags that kernels and blocked calls poll, and the group's
// end frees the communicator. That leaves time for a thread that is inside to get out. Older releases free it at once,
// so they cannot be aborted until no thread is inside. A non-blocking call does not stay inside.
void Communicator::abort(Device device, const std::function<void()>& kernels_may_exit) {
  ncclComm_t handle = handle_.exchange(nullptr);
  if (handle == nullptr) return;
  const bool in_two_steps = blocking_ && loaded_version() >= NCCL_VERSION(2, 22, 3);
  if (in_two_steps) {
    api().ncclGroupStart();
    api().ncclCommAbort(handle);
  }
  if (kernels_may_exit) kernels_may_exit();
  {
    const std::lock_guard no_call_running(call_mutex_);
  }
  // This must come after the abort flags are set, because any CUDA call may wait behind a blocked launch.
  cudaSetDevice(device.index());
  in_two_steps ? api().ncclGroupEnd() : api().ncclCommAbort(handle);
  job_abandoned_ = false;
  job_abandoned_.notify_all();
}

void Communicator::shut_down(const Wait& wait) {
  call_nccl(wait, [&](ncclComm_t handle) { check(api().ncclCommFinalize(handle), "ncclCommFinalize"); });
  if (ncclComm_t handle = handle_.exchange(nullptr)) check(api().ncclCommDestroy(handle), "ncclCommDestroy");
}

}  // namespace gradsync::detail::nccl
