#include "reducer/autograd/contexts.hpp"

#include <algorithm>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"
#include "reducer/autograd/pass.hpp"

namespace gradsync::detail::remote {
namespace {

/// An id is its owner's rank, followed by this many bits of a count from 1.
constexpr int kCountBits = 44;
constexpr std::size_t kMostOpen = 4096;

std::uint64_t first_id(int owner) { return (static_cast<std::uint64_t>(owner) << kCountBits) + 1; }
int owner_of(ContextId id) { return static_cast<int>(id >> kCountBits); }

bool has_ended(ContextId id, const Ledger& ledger) {
  return id < ledger.next && !std::ranges::binary_search(ledger.open, id);
}

/// Each begin and each end makes it greater.
std::uint64_t age_of(const Ledger& ledger) {
  return (2 * (ledger.next % (ContextId{1} << kCountBits))) - ledger.open.size();
}

/// Unlike `std::thread::id`, it is never given to a later thread.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t own = ++threads;
  return own;
}

void end_context(Record& record) {
  for (const auto& [id, pass] : record.end()) pass->give_up("its context has ended");
}

}  // namespace

Contexts::Contexts(Core& core) : core_(core), last_pass_(first_id(core.rank())) {
  ledgers_[core.rank()].next = first_id(core.rank());
}

ContextId Contexts::begin() {
  core_.settings().require_own_process();
  const std::lock_guard lock(mutex_);
  if (closed_) reject("Context: the agent has been shut down");
  Ledger& own = ledgers_[core_.rank()];
  if (own.open.size() == kMostOpen) reject("Context: this worker has {} open already, which is the limit", kMostOpen);
  held_.try_emplace(own.next);
  return own.open.emplace_back(own.next++);
}

void Contexts::end(ContextId id) {
  std::unique_lock lock(mutex_);
  Ledger& own = ledgers_[core_.rank()];
  std::erase(own.open, id);
  const Ledger ledger = own;
  lock.unlock();
  release_ended(ledger);
}

void Contexts::release_ended(const Ledger& ledger) {
  const int owner = owner_of(ledger.next);
  std::vector<std::shared_ptr<Record>> ended;
  std::set<int> reached;
  {
    const std::lock_guard lock(mutex_);
    if (Ledger& known = ledgers_[owner]; age_of(ledger) > age_of(known)) known = ledger;
    for (auto next = held_.lower_bound(first_id(owner)); next != held_.end() && next->first < ledger.next;) {
      const auto one = next++;
      if (!has_ended(one->first, ledger)) continue;
      ended.push_back(one->second.record);
      reached.merge(one->second.contacted);
      held_.erase(one);
    }
  }
  for (const auto& record : ended) end_context(*record);
  for (const int worker : reached) {
    if (worker != owner && worker != core_.rank())
      core_.client().call({worker, kRelease, {to_bytes(ledger)}, core_.client().default_deadline()});
  }
}

std::shared_ptr<Record> Contexts::find(ContextId id) const {
  const std::lock_guard lock(mutex_);
  const auto found = held_.find(id);
  return found == held_.end() ? nullptr : found->second.record;
}

std::shared_ptr<Record> Contexts::require(ContextId id) const {
  core_.settings().require_own_process();
  auto record = find(id);
  if (!record) reject("context {} has ended, or has never reached {}", id, core_.name(core_.rank()));
  return record;
}

std::optional<ContextId> Contexts::current() const {
  const std::lock_guard lock(mutex_);
  const auto [first, last] = entered_.equal_range(thread_number());
  return first == last ? std::nullopt : std::optional(std::prev(last)->second);
}

std::size_t Contexts::size() const {
  const std::lock_guard lock(mutex_);
  return held_.size();
}

Scope Contexts::contact(int callee) {
  const std::optional<ContextId> id = current();
  if (!id) return {};
  const std::lock_guard lock(mutex_);
  const auto found = held_.find(*id);
  // The callee would never be told of the end, so it must not begin to hold the context.
  if (found == held_.end()) return {*id, true};
  found->second.contacted.insert(callee);
  return {*id};
}

std::shared_ptr<void> Contexts::enter(Scope scope) {
  std::unique_lock lock(mutex_);
  if (!scope.ended && !closed_ && !has_ended(scope.id, ledgers_[owner_of(scope.id)])) held_.try_emplace(scope.id);
  const auto entry = entered_.emplace(thread_number(), scope.id);
  lock.unlock();
  return {this, [entry](Contexts* self) {
            const std::lock_guard again(self->mutex_);
            self->entered_.erase(entry);
          }};
}

std::uint64_t Contexts::sending(Scope scope, const Tensor& tensor) {
  if (!is_floating(tensor.buffer.dtype)) reject("a tensor of {} cannot have a gradient", name_of(tensor.buffer.dtype));
  const std::shared_ptr<Record> record = find(scope.id);
  return record ? record->add_send(tensor) : kUntracked;
}

// Also outside any context, so that a backward pass which gets there fails, and does not quietly stop.
Edge Contexts::received(const Route& route, std::uint64_t origin, const Tensor& tensor) {
  const std::shared_ptr<Record> record = origin == kUntracked ? nullptr : find(route.scope.id);
  return {std::make_shared<ReceiveNode>("a tensor from " + core_.name(route.peer), tensor, record, route, origin)};
}

void Contexts::forget_all() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto held = std::exchange(held_, {});
  lock.unlock();
  for (const auto& [id, one] : held) end_context(*one.record);
}

}  // namespace gradsync::detail::remote
