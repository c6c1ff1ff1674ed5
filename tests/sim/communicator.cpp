#include "tests/sim/communicator.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "tests/sim/capture.hpp"

namespace sim = gradsync::sim;
using sim::Fault;

namespace {

void nap() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

bool blocking_is_forced() {
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  return forced != nullptr && std::string_view(forced) == "1";
}

struct Wish {
  int color;
  int key;
  int rank;
};

}  // namespace

ncclComm::Call::Call(ncclComm* communicator) : communicator_(communicator) {
  if (communicator == nullptr) sim::misuse("NCCL was given a null communicator");
  if (communicator->in_call_.exchange(true, std::memory_order_relaxed)) {
    sim::misuse("two threads are inside NCCL on one communicator");
  }
}

ncclComm::Call::~Call() { communicator_->in_call_.store(false, std::memory_order_relaxed); }

ncclComm::ncclComm(std::uint64_t id, int rank, int size, int device, bool blocking)
    : link_(new Link{{id, rank, size}}), device_(device), blocking_(blocking || blocking_is_forced()) {
  sim::count(device_, &sim::Counts::live_communicators);
}

ncclComm::~ncclComm() { sim::count(device_, &sim::Counts::live_communicators, -1); }

ncclResult_t ncclComm::poll() {
  if (error_ == ncclSuccess) error_ = next_error_;
  if (job_ && idle_polls_ > 0) {
    --idle_polls_;
  } else if (job_ && job_()) {
    job_ = nullptr;
  }
  if (error_ != ncclSuccess || !job_) return error_;
  if (!blocking_) sim::count(device_, &sim::Counts::in_progress);
  return ncclInProgress;
}

ncclResult_t ncclComm::admit() {
  if (error_ == ncclSuccess && job_) error_ = ncclInvalidArgument;
  return error_;
}

ncclResult_t ncclComm::start(Fault fault, std::function<bool()> job) {
  if (fault == Fault::refusal) return error_ = ncclSystemError;
  if (fault == Fault::silence) job = [] { return false; };
  if (fault == Fault::async_error) job = [this] { return (error_ = ncclRemoteError) != ncclSuccess; };
  job_ = std::move(job);
  idle_polls_ = sim::draw(4);
  if (!blocking_) return ncclInProgress;
  while (poll() == ncclInProgress) nap();
  return error_;
}

ncclResult_t ncclComm::connect() {
  const Fault fault = sim::next_fault(device_);
  if (fault == Fault::none) link_->fabric.join();
  return start(fault, [this] { return link_->fabric.all_joined(); });
}

ncclResult_t ncclComm::launch(std::vector<std::function<void(sim::Exchange&)>> calls, cudaStream_t stream) {
  if (stream == cudaStreamPerThread && !blocking_) sim::misuse("NCCL launches from another thread than the caller's");
  if (sim::device_of(stream) != device_) return error_ = ncclUnhandledCudaError;
  // After a launch that goes wrong later, the kernel spins until it is aborted.
  const Fault fault = sim::next_fault(device_);
  sim::count(device_, &sim::Counts::nccl_launches);
  const sim::Step kernel = [link = link_, calls = std::move(calls), fault,
                            exchange = std::shared_ptr<sim::Exchange>()]() mutable {
    if (link->aborted) return true;
    if (!exchange) {
      exchange = std::make_shared<sim::Exchange>(link->fabric.rank(), link->fabric.size());
      for (const auto& call : calls) call(*exchange);
    }
    return fault == Fault::none && exchange->advance(link->fabric);
  };
  return start(fault == Fault::refusal ? fault : Fault::none, [=, this] {
    if (!sim::capture(stream, kernel, graph_token_)) last_kernel_ = sim::enqueue(stream, kernel, last_kernel_);
    if (fault == Fault::async_error) next_error_ = ncclRemoteError;
    return true;
  });
}

ncclResult_t ncclComm::split(int color, int key, bool blocking, ncclComm** part) {
  if (!sim::reached(last_kernel_)) sim::misuse("a communicator was split while it had work in flight");
  *part = nullptr;
  const auto wishes = std::make_shared<std::vector<Wish>>(static_cast<std::size_t>(size()), Wish{color, key, rank()});
  const auto exchange = std::make_shared<sim::Exchange>(rank(), size());
  exchange->all_gather(&wishes->at(static_cast<std::size_t>(rank())), wishes->data(), sizeof(Wish));
  const std::uint64_t id =
      ((link_->fabric.id() + ++splits_) * 0x9E3779B97F4A7C15U) + (static_cast<std::uint64_t>(color) << 20);

  const ncclResult_t status = start(sim::next_fault(device_), [=, this] {
    if (!exchange->advance(link_->fabric)) return false;
    if (color == NCCL_SPLIT_NOCOLOR) return true;
    if (!part_) {
      const auto same = [&](const Wish& wish) { return wish.color == color; };
      const auto ahead = [&](const Wish& wish) {
        return same(wish) && std::pair(wish.key, wish.rank) < std::pair(key, rank());
      };
      part_ = std::make_unique<ncclComm>(id, static_cast<int>(std::ranges::count_if(*wishes, ahead)),
                                         static_cast<int>(std::ranges::count_if(*wishes, same)), device_, blocking);
      part_->link_->fabric.join();
    }
    if (!part_->link_->fabric.all_joined()) return false;
    *part = part_.release();
    return true;
  });
  // NCCL says success while the split is still running.
  return status == ncclInProgress ? ncclSuccess : status;
}

ncclResult_t ncclComm::register_window(void* data, ncclWindow_t* window) {
  if (!sim::reached(last_kernel_)) sim::misuse("a window was registered while the communicator had work in flight");
  const auto present = std::make_shared<std::vector<char>>(static_cast<std::size_t>(size()));
  const auto barrier = std::make_shared<sim::Exchange>(rank(), size());
  barrier->all_gather(&present->at(static_cast<std::size_t>(rank())), present->data(), 1);
  const ncclResult_t status = start(sim::next_fault(device_), [this, data, window, present, barrier] {
    if (!barrier->advance(link_->fabric)) return false;
    *window = static_cast<ncclWindow_t>(data);
    sim::count(device_, &sim::Counts::windows);
    return true;
  });
  // As with a split.
  return status == ncclInProgress ? ncclSuccess : status;
}

ncclResult_t ncclComm::finalize() {
  return start(sim::next_fault(device_), [this] { return sim::reached(last_kernel_) && !in_graph(); });
}

void ncclComm::close() {
  sim::await(last_kernel_);
  link_->fabric.leave();
  while (!link_->fabric.all_left() || in_graph()) nap();
}

void ncclComm::abort() {
  link_->aborted = true;
  link_->fabric.leave();
  sim::await(last_kernel_);
  while (in_graph()) nap();
}
