#include "reducer/autograd/contexts.hpp"

#include <algorithm>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"
#include "reducer/autograd/pass.hpp"

namespace gradsync::detail::remote {
namespace {

/// A context id holds its owner's rank in the high bits, and a counter that starts at 1 in this many low bits.
constexpr int kCountBits = 44;
constexpr std::size_t kMaxContexts = 4096;

std::uint64_t first_id(int owner) { return (static_cast<std::uint64_t>(owner) << kCountBits) + 1; }
int owner_of(ContextId id) { return static_cast<int>(id >> kCountBits); }

bool has_ended(ContextId id, const OpenContexts& list) {
  return id < list.next && !std::ranges::binary_search(list.open, id);
}

/// The version rises by one whenever the owner begins or ends a context, so it tells which of two lists is newer.
std::uint64_t version_of(const OpenContexts& list) {
  return (2 * (list.next % (ContextId{1} << kCountBits))) - list.open.size();
}

/// Returns an id for this thread that, unlike `std::thread::id`, is never reused.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t own = ++threads;
  return own;
}

void end_context(ContextState& state) {
  for (const auto& [id, pass] : state.end()) pass->abort("its context has ended");
}

}  // namespace

Contexts::Contexts(Core& core) : core_(core), last_pass_(first_id(core.rank())) {
  lists_[core.rank()].next = first_id(core.rank());
}

ContextId Contexts::begin() {
  core_.settings().require_own_process();
  const std::lock_guard lock(mutex_);
  if (closed_) reject("Context: the agent has been shut down");
  OpenContexts& own = lists_[core_.rank()];
  if (own.open.size() == kMaxContexts)
    reject("Context: this worker has {} open already, which is the limit", kMaxContexts);
  entries_.try_emplace(own.next);
  return own.open.emplace_back(own.next++);
}

void Contexts::end(ContextId id) {
  std::unique_lock lock(mutex_);
  OpenContexts& own = lists_[core_.rank()];
  std::erase(own.open, id);
  const OpenContexts list = own;
  lock.unlock();
  release_ended(list);
}

void Contexts::release_ended(const OpenContexts& list) {
  const int owner = owner_of(list.next);
  std::vector<std::shared_ptr<ContextState>> ended;
  std::set<int> reached;
  {
    const std::lock_guard lock(mutex_);
    if (OpenContexts& known = lists_[owner]; version_of(list) > version_of(known)) known = list;
    for (auto next = entries_.lower_bound(first_id(owner)); next != entries_.end() && next->first < list.next;) {
      const auto one = next++;
      if (!has_ended(one->first, list)) continue;
      ended.push_back(one->second.state);
      reached.merge(one->second.contacted);
      entries_.erase(one);
    }
  }
  for (const auto& state : ended) end_context(*state);
  for (const int worker : reached) {
    if (worker != owner && worker != core_.rank())
      core_.client().call({worker, kRelease, {to_bytes(list)}, core_.client().default_deadline()});
  }
}

std::shared_ptr<ContextState> Contexts::find(ContextId id) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : found->second.state;
}

std::shared_ptr<ContextState> Contexts::require(ContextId id) const {
  core_.settings().require_own_process();
  auto state = find(id);
  if (!state) reject("context {} has ended, or has never reached {}", id, core_.name(core_.rank()));
  return state;
}

std::optional<ContextId> Contexts::current() const {
  const std::lock_guard lock(mutex_);
  const auto [first, last] = entered_.equal_range(thread_number());
  return first == last ? std::nullopt : std::optional(std::prev(last)->second);
}

std::size_t Contexts::size() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

ContextRef Contexts::record_call(int callee) {
  const std::optional<ContextId> id = current();
  if (!id) return {};
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(*id);
  // The context has ended. The callee must not create state for it, since nobody would tell it to release that state.
  if (found == entries_.end()) return {*id, true};
  found->second.contacted.insert(callee);
  return {*id};
}

std::shared_ptr<void> Contexts::enter(ContextRef context) {
  std::unique_lock lock(mutex_);
  if (!context.ended && !closed_ && !has_ended(context.id, lists_[owner_of(context.id)]))
    entries_.try_emplace(context.id);
  const auto entry = entered_.emplace(thread_number(), context.id);
  lock.unlock();
  return {this, [entry](Contexts* self) {
            const std::lock_guard again(self->mutex_);
            self->entered_.erase(entry);
          }};
}

std::uint64_t Contexts::record_send(ContextRef context, const Tensor& tensor) {
  if (!is_floating(tensor.buffer.dtype)) reject("a tensor of {} cannot have a gradient", name_of(tensor.buffer.dtype));
  const std::shared_ptr<ContextState> state = find(context.id);
  return state ? state->add_send(tensor) : kUntracked;
}

// The node is created even outside a context, so that a pass that reaches it fails instead of silently stopping there.
Edge Contexts::record_receive(const Route& route, std::uint64_t send_id, const Tensor& tensor) {
  const std::shared_ptr<ContextState> state = send_id == kUntracked ? nullptr : find(route.context.id);
  return {std::make_shared<ReceiveNode>("a tensor from " + core_.name(route.peer), tensor, state, route, send_id)};
}

void Contexts::release_all() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto held = std::exchange(entries_, {});
  lock.unlock();
  for (const auto& [id, one] : held) end_context(*one.state);
}

}  // namespace gradsync::detail::remote
