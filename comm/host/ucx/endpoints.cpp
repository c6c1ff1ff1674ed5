#include "comm/host/ucx/endpoints.hpp"

#include <poll.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "comm/base/deadline.hpp"
#include "comm/base/per_process.hpp"

namespace gradsync::detail::ucx {
namespace {

using namespace std::chrono_literals;

struct LiveEndpoints {
  std::mutex mutex;
  std::vector<std::weak_ptr<Endpoints>> all;
};

Request started(ucs_status_ptr_t outcome, bool incoming) {
  if (UCS_PTR_IS_PTR(outcome)) return {outcome, UCS_INPROGRESS, incoming};
  return {nullptr, UCS_PTR_STATUS(outcome), incoming};
}

/// The requests of a worker that has been destroyed have gone with it.
void cancel_all(std::span<Request> requests) {
  for (Request& request : requests) request = {nullptr, UCS_ERR_CANCELED, request.incoming};
}

void poll_descriptor(int descriptor, Clock::duration limit) {
  pollfd watched{descriptor, POLLIN, 0};
  const timespec timeout{.tv_sec = limit / 1s, .tv_nsec = limit % 1s / 1ns};
  ppoll(&watched, 1, &timeout, nullptr);
}

}  // namespace

Endpoints::Endpoints(const tcp::Interface& interface, int ranks, bool is_disposable)
    : is_disposable_(is_disposable),
      context_(make_context(interface, ranks)),
      endpoints_(static_cast<std::size_t>(ranks)) {
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(api().ucp_worker_create(context_.get(), &params, &worker), "ucp_worker_create");
  worker_.reset(worker);
  check(api().ucp_worker_get_efd(worker, &event_descriptor_), "ucp_worker_get_efd");

  ucp_address_t* address = nullptr;
  std::size_t size_bytes = 0;
  check(api().ucp_worker_get_address(worker, &address, &size_bytes), "ucp_worker_get_address");
  address_.assign(reinterpret_cast<const char*>(address), size_bytes);
  api().ucp_worker_release_address(worker, address);
}

Endpoints::~Endpoints() {
  stop_thread();
  if (worker_) close_all();
}

void Endpoints::stop_thread() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  if (worker_) api().ucp_worker_signal(worker_.get());
  lock.unlock();
  resumed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

// A program may call `exit` with a group that it never released, while a slower rank still needs its last message.
void Endpoints::flush_at_exit() {
  [[maybe_unused]] static const int registered = std::atexit([] {
    const auto live = PerProcess<LiveEndpoints>::get();
    if (!live) return;
    const std::lock_guard lock(live->mutex);
    for (const auto& known : live->all) {
      if (const auto alive = known.lock()) alive->flush();
    }
  });
  const auto live = PerProcess<LiveEndpoints>::get_or_make();
  const std::lock_guard lock(live->mutex);
  std::erase_if(live->all, [](const auto& known) { return known.expired(); });
  live->all.push_back(weak_from_this());
  live_endpoints_ = live;
}

void Endpoints::flush() {
  stop_thread();
  std::unique_lock lock(mutex_);
  if (abandoned_) return;
  const ucp_request_param_t params{};
  Request flushing = started(api().ucp_worker_flush_nbx(worker_.get(), &params), false);
  lock.unlock();
  if (!poll_until(Clock::now() + 1s, [&] { return test({&flushing, 1}); })) abandon({&flushing, 1});
}

void Endpoints::close_all() {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  params.flags = abandoned_ ? UCP_EP_CLOSE_FLAG_FORCE : 0;
  std::vector<Request> closing;
  for (ucp_ep_h endpoint : endpoints_) {
    if (endpoint != nullptr) closing.push_back(started(api().ucp_ep_close_nbx(endpoint, &params), false));
  }
  std::ignore = poll_until(Clock::now() + (abandoned_ ? 0s : 1s), [&] {
    if (!abandoned_) progress();
    std::ranges::for_each(closing, poll_request);
    return std::ranges::none_of(closing, &Request::handle);
  });
  for (const Request& request : closing) {
    if (request.handle != nullptr) api().ucp_request_free(request.handle);
  }
}

void Endpoints::connect(std::vector<std::string> addresses) {
  addresses_ = std::move(addresses);
  thread_ = std::thread([this] { run_in_background(); });
  flush_at_exit();
}

void Endpoints::progress() {
  while (api().ucp_worker_progress(worker_.get()) != 0) {
  }
}

void Endpoints::run_in_background() {
  pthread_setname_np(pthread_self(), "gradsync-ucx");
  while (!stopping_) {
    if (used_.exchange(false)) {
      std::this_thread::sleep_for(2ms);
      continue;
    }
    std::unique_lock lock(mutex_);
    resumed_.wait(lock, [&] { return !abandoned_ || stopping_; });
    if (stopping_) return;
    progress();
    if (api().ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY) continue;
    lock.unlock();
    poll_descriptor(event_descriptor_, 100ms);
  }
}

Request Endpoints::send(const void* data, std::size_t size_bytes, int peer, std::uint64_t tag) {
  const std::lock_guard lock(mutex_);
  if (!worker_) return {nullptr, UCS_ERR_CANCELED};
  ucp_ep_h& endpoint = endpoints_[static_cast<std::size_t>(peer)];
  if (endpoint == nullptr) {
    ucp_ep_params_t params{};
    params.field_mask =
        UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(addresses_[static_cast<std::size_t>(peer)].data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    // Pending sends report the error themselves. If there are none, it only means that the peer has finished.
    params.err_handler.cb = [](void*, ucp_ep_h, ucs_status_t) {};
    if (const ucs_status_t status = api().ucp_ep_create(worker_.get(), &params, &endpoint); status != UCS_OK)
      return {nullptr, status};
  }
  const ucp_request_param_t params{};
  return started(api().ucp_tag_send_nbx(endpoint, data, size_bytes, tag, &params), false);
}

Request Endpoints::recv(void* data, std::size_t size_bytes, std::uint64_t tag) {
  ucp_request_param_t params{};
  // Only a request tells the length of a message that has arrived already.
  params.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  const std::lock_guard lock(mutex_);
  if (!worker_) return {nullptr, UCS_ERR_CANCELED, true};
  return started(api().ucp_tag_recv_nbx(worker_.get(), data, size_bytes, tag, ~std::uint64_t{0}, &params), true);
}

void Endpoints::poll_request(Request& request) {
  if (request.handle == nullptr) return;
  ucp_tag_recv_info_t info{};
  request.status = request.incoming ? api().ucp_tag_recv_request_test(request.handle, &info)
                                    : api().ucp_request_check_status(request.handle);
  if (request.status == UCS_INPROGRESS) return;
  request.received_bytes = info.length;
  api().ucp_request_free(std::exchange(request.handle, nullptr));
}

bool Endpoints::test(std::span<Request> requests) {
  const std::lock_guard lock(mutex_);
  if (!worker_) {
    cancel_all(requests);
    return true;
  }
  used_ = true;
  progress();
  std::ranges::for_each(requests, poll_request);
  const auto failed = [](const Request& request) { return request.handle == nullptr && request.status != UCS_OK; };
  if (std::ranges::any_of(requests, failed)) return true;
  if (std::ranges::any_of(requests, &Request::handle)) return false;
  if (std::exchange(abandoned_, false)) resumed_.notify_one();
  return true;
}

void Endpoints::await_news(Clock::duration limit) {
  std::unique_lock lock(mutex_);
  if (!worker_ || api().ucp_worker_arm(worker_.get()) == UCS_ERR_BUSY) return;
  lock.unlock();
  poll_descriptor(event_descriptor_, limit);
}

bool Endpoints::abandon(std::span<Request> requests) noexcept {
  const std::lock_guard lock(mutex_);
  if (!worker_) {
    cancel_all(requests);
    return true;
  }
  bool all_ended = true;
  for (Request& request : requests) {
    if (request.handle != nullptr && request.incoming) api().ucp_request_cancel(worker_.get(), request.handle);
    poll_request(request);
    if (request.handle == nullptr) continue;
    api().ucp_request_free(std::exchange(request.handle, nullptr));
    all_ended = false;
  }
  abandoned_ = abandoned_ || !all_ended;
  if (all_ended || !is_disposable_) return all_ended;
  close_all();
  worker_.reset();
  return true;
}

}  // namespace gradsync::detail::ucx
