#include <algorithm>

#include "comm/base/reject.hpp"
#include "comm/health/failure.hpp"
#include "comm/rpc/core.hpp"

namespace gradsync::rpc {

using detail::reject;
using detail::remote::Core;

CallError::CallError(const std::string& message, int worker) : Error(message), worker_(worker) {}
int CallError::worker() const noexcept { return worker_; }

Future::Future(std::shared_ptr<Core> core, std::shared_ptr<detail::remote::Call> call)
    : core_(std::move(core)), call_(std::move(call)) {}

bool Future::done() const {
  core_->settings().require_own_process();
  if (detail::Clock::now() >= call_->deadline) core_->client().wait(*call_);
  return call_->done();
}

Message Future::get() const {
  core_->settings().require_own_process();
  return core_->client().get(*call_);
}

Agent::Agent(std::shared_ptr<Core> core) : core_(std::move(core)) {}
Agent::Agent(Agent&& other) noexcept = default;

Agent::~Agent() {
  if (!core_) return;
  core_->settings().in_forked_child() ? detail::keep_forever(std::move(core_)) : core_->shut_down_quietly();
}

Core& Agent::core() const {
  if (!core_) reject("this Agent has been moved from");
  core_->settings().require_own_process();
  return *core_;
}

int Agent::rank() const { return core().rank(); }
int Agent::size() const { return core().settings().size(); }

int Agent::find(std::string_view name) const {
  const std::vector<std::string>& names = core().settings().names;
  const auto found = std::ranges::find(names, name);
  if (name.empty() || found == names.end()) reject("find: no worker is named {:?}", name);
  return static_cast<int>(found - names.begin());
}

void Agent::handle(std::string name, Handler handler) { core().server().handle(std::move(name), std::move(handler)); }
void Agent::map_devices(int worker, DeviceMap map) {
  for (const DevicePair& pair : map) core().devices().of(pair.from);
  core().client().map_devices(worker, std::move(map));
}

void Agent::start() { core().server().start(); }

Message Agent::call(int worker, std::string_view handler, Message request, const CallOptions& options) const {
  const Future future = call_async(worker, handler, std::move(request), options);
  return core_->client().get(*future.call_);
}

Future Agent::call_async(int worker, std::string_view handler, Message request, const CallOptions& options) const {
  detail::remote::Client& own = core().client();
  return {core_, own.call({.worker = worker,
                           .handler = std::string(handler),
                           .request = std::move(request),
                           .deadline = own.deadline_for(options.timeout),
                           .internal = false,
                           .map = own.map_to(worker)})};
}

Tensor Agent::allocate(std::size_t count, DType dtype, Device device) const {
  if (count > kMostTensorBytes / size_of(dtype)) {
    reject("allocate: {} elements of {} are more than the limit of {} bytes", count, name_of(dtype), kMostTensorBytes);
  }
  return core().devices().allocate(count, dtype, device);
}

void Agent::shutdown(const ShutdownOptions& options) { core().shut_down(options.timeout); }

}  // namespace gradsync::rpc
