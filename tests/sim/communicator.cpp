#include "tests/sim/communicator.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "tests/sim/capture.hpp"
#include "tests/sim/exchange.hpp"
#include "tests/sim/memory.hpp"

namespace sim = gradsync::sim;
using sim::Fault;

namespace {

bool blocking_unless_forced(bool blocking) {
  const char* text = std::getenv("NCCL_COMM_BLOCKING");
  const std::string_view forced = text == nullptr ? "" : text;
  return forced == "1" || (blocking && forced != "0");
}

/// NCCL returns ncclSuccess, not ncclInProgress, while a split or a window registration is still running.
ncclResult_t hide_progress(ncclResult_t status) { return status == ncclInProgress ? ncclSuccess : status; }

}  // namespace

ncclComm::Call::Call(ncclComm* communicator, const char* misuse) : communicator_(communicator) {
  if (communicator == nullptr) sim::misuse("NCCL was given a null communicator");
  if (communicator->in_call_.exchange(true, std::memory_order_relaxed)) sim::misuse(misuse);
}

ncclComm::Call::~Call() { communicator_->in_call_.store(false, std::memory_order_relaxed); }

ncclComm::ncclComm(std::unique_ptr<sim::HostSide> host_side, std::uint64_t id, int rank, int size, int device,
                   bool blocking)
    : host_side_(std::move(host_side)),
      link_(new Link{{id, rank, size}}),
      device_(device),
      blocking_(blocking_unless_forced(blocking)) {
  sim::count(device_, &sim::Counts::communicators);
  sim::count(device_, &sim::Counts::live_communicators);
}

ncclComm::~ncclComm() { sim::count(device_, &sim::Counts::live_communicators, -1); }

void ncclComm::advance() {
  const ncclResult_t state = host_side_->state();
  if (state == ncclInProgress) return;
  if (state != ncclSuccess) {
    error_ = state;
  } else if (job_ && job_()) {
    job_ = nullptr;
  } else if (job_ && link_->aborted) {
    error_ = ncclInternalError;
  }
}

ncclResult_t ncclComm::poll() {
  if (error_ == ncclSuccess) error_ = next_error_;
  if (idle_polls_ > 0) {
    --idle_polls_;
  } else if (error_ == ncclSuccess) {
    advance();
  }
  if (error_ != ncclSuccess || !job_) return error_;
  if (!blocking_) sim::count(device_, &sim::Counts::in_progress);
  return ncclInProgress;
}

ncclResult_t ncclComm::admit() {
  if (error_ == ncclSuccess && job_) error_ = ncclInvalidArgument;
  return error_;
}

template <class HostCall>
ncclResult_t ncclComm::start(Fault fault, HostCall call, std::function<bool()> job) {
  switch (fault) {
    case Fault::rejection: return error_ = ncclSystemError;
    case Fault::silence: job = [] { return false; }; break;
    case Fault::async_error: job = [this] { return (error_ = ncclRemoteError) != ncclSuccess; }; break;
    case Fault::none:
      if (const ncclResult_t status = hide_progress(call()); status != ncclSuccess) return error_ = status;
  }
  job_ = std::move(job);
  if (!blocking_) {
    idle_polls_ = sim::draw(4);
    return ncclInProgress;
  }
  while (poll() == ncclInProgress) sim::nap();
  return error_;
}

void ncclComm::begin_init(const ncclUniqueId& id, ncclConfig_t* config) {
  init_fault_ = sim::next_fault(device_);
  if (init_fault_ == Fault::none) host_side_->begin_init(size(), id, rank(), config);
}

ncclResult_t ncclComm::finish_init() {
  const auto call = [&] {
    link_->fabric.file().join();
    return host_side_->finish_init();
  };
  return start(init_fault_, call, [] { return true; });
}

void ncclComm::enqueue_kernel(Operations operations, cudaStream_t stream, bool hangs) {
  const auto uses = [&](const Window& window) {
    return std::ranges::any_of(operations, [&](const sim::Operation& operation) {
      return sim::holds(window.memory, operation.from) || sim::holds(window.memory, operation.to);
    });
  };
  const auto unused = std::ranges::partition(windows_, uses).begin();
  // A graph runs a fresh copy of the kernel at each launch.
  sim::Step kernel = [link = link_, operations = std::move(operations), hangs,
                      exchange = std::shared_ptr<sim::Exchange>()]() mutable {
    if (link->aborted) {
      link->fabric.stop_waiting();
    } else if (hangs) {
      return false;
    }
    if (!exchange) exchange = std::make_shared<sim::Exchange>(link->fabric, operations);
    return exchange->advance();
  };
  if (sim::capture(stream, kernel, graph_token_)) return;
  last_kernel_ = sim::enqueue(stream, std::move(kernel), last_kernel_);
  std::for_each(windows_.begin(), unused, [&](Window& window) { window.last_kernel = last_kernel_; });
}

ncclResult_t ncclComm::launch(Operations operations, cudaStream_t stream) {
  if (stream == cudaStreamPerThread && !blocking_) sim::misuse("NCCL launches from another thread than the caller's");
  if (sim::device_of(stream) != device_) return error_ = ncclUnhandledCudaError;
  for (const sim::Operation& operation : operations) sim::require_buffers(operation, rank(), size());
  if (!sim::real_nccl()) sim::count(device_, &sim::Counts::nccl_launches);
  if (sim::on_library_thread()) sim::count(device_, &sim::Counts::nccl_launches_off_thread);
  operations_ = std::move(operations);
  // If the injected fault is an asynchronous error or silence, the launch succeeds and its kernel spins until aborted.
  const Fault fault = sim::next_fault(device_);
  const auto call = [&] { return host_side_->launch(operations_, stream); };
  return start(fault == Fault::rejection ? fault : Fault::none, call, [=, this] {
    // In non-blocking mode, a full launch queue blocks NCCL's own thread instead of the caller.
    if (!blocking_ && !sim::has_room(stream)) return false;
    enqueue_kernel(std::move(operations_), stream, fault != Fault::none);
    if (fault == Fault::async_error) next_error_ = ncclRemoteError;
    return true;
  });
}

ncclResult_t ncclComm::simulate(const Operations& operations, cudaStream_t stream, ncclSimInfo_t* info) {
  if (!blocking_) sim::misuse("ncclGroupSimulateEnd launches its group on a non-blocking communicator");
  const auto has_peer = [](const sim::Operation& operation) {
    return operation.kind == sim::Operation::Kind::send || operation.kind == sim::Operation::Kind::receive;
  };
  if (std::ranges::any_of(operations, has_peer)) {
    sim::misuse("ncclGroupSimulateEnd notes the peer of a send or recv as connected, and never connects it");
  }
  return start(Fault::none, [&] { return host_side_->simulate(operations, stream, info); }, [] { return true; });
}

ncclResult_t ncclComm::split(int color, int key, ncclConfig_t* config, ncclComm** child) {
  if (!sim::reached(last_kernel_)) sim::misuse("a communicator was split while it had work in flight");
  *child = nullptr;
  const std::uint64_t id = sim::id_of_child(link_->fabric.id(), ++splits_, color);
  const bool blocking = config == nullptr ? blocking_ : config->blocking != 0;
  const auto call = [&] { return host_side_->split(color, key, config); };
  return hide_progress(start(sim::next_fault(device_), call, [=, this] {
    if (!child_) {
      auto [host_side, rank, size] = host_side_->take_child();
      if (!host_side) return true;
      child_ = std::make_unique<ncclComm>(std::move(host_side), id, rank, size, device_, blocking);
      child_->link_->fabric.file().join();
    }
    if (!child_->link_->fabric.file().all_joined()) return false;
    *child = child_.release();
    return true;
  }));
}

ncclResult_t ncclComm::register_window(void* data, std::size_t size_bytes, ncclWindow_t* window, int flags) {
  const auto call = [&] { return host_side_->register_window(data, size_bytes, window, flags); };
  return hide_progress(start(sim::next_fault(device_), call, [=, this] {
    if (*window == nullptr) return true;
    windows_.push_back({*window, {static_cast<const std::byte*>(data), size_bytes}});
    sim::count(device_, &sim::Counts::windows);
    return true;
  }));
}

ncclResult_t ncclComm::deregister_window(ncclWindow_t window) {
  if (window == nullptr) return ncclSuccess;
  const auto found = std::ranges::find(windows_, window, &Window::handle);
  if (found == windows_.end()) sim::misuse("a window was deregistered that is not registered");
  if (!sim::reached(found->last_kernel)) sim::misuse("a window was deregistered while a kernel used it");
  sim::require_registered(found->memory.data(), found->memory.size());
  windows_.erase(found);
  sim::count(device_, &sim::Counts::windows, -1);
  return host_side_->deregister_window(window);
}

ncclResult_t ncclComm::finalize() {
  const auto call = [&] { return host_side_->finalize(); };
  return start(sim::next_fault(device_), call, [this] { return sim::reached(last_kernel_) && !in_graph(); });
}

void ncclComm::await_kernels() {
  sim::await(last_kernel_);
  while (in_graph()) sim::nap();
}

ncclResult_t ncclComm::destroy() {
  await_kernels();
  return host_side_->destroy();
}

void ncclComm::set_abort_flag() {
  link_->aborted = true;
  host_side_->set_abort_flag();
}

void ncclComm::finish_abort() {
  await_kernels();
  host_side_->finish_abort();
  sim::count(device_, &sim::Counts::windows, -std::ssize(windows_));
}
