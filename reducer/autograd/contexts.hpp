// The distributed autograd contexts that a worker holds, and how they are released.
//
// The worker that created a context *owns* it. When a context ends, the owner sends its list of open contexts to every
// worker that it has called in that context, and each forwards the list to those that it has called. The list covers
// all of the owner's contexts so far, so the latest list from each owner is enough to keep a late request from
// recreating an ended context. Memory therefore does not grow with the number of ended contexts.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "comm/rpc/core.hpp"
#include "reducer/autograd/context_state.hpp"

namespace gradsync::detail::remote {

using autograd::ContextId;

struct OpenContexts {
  /// The id that the owner's next context will get.
  ContextId next = 0;
  /// The ids of the owner's contexts that have not ended, in ascending order.
  std::vector<ContextId> open{};
};

/// Thread-safe. The agent's `Core` owns this object.
class Contexts final : public Tracker {
 public:
  explicit Contexts(Core& core);

  Core& core() { return core_; }

  ContextId begin();
  void end(ContextId id);
  PassId next_pass() { return ++last_pass_; }

  /// Returns the context's state, or null if this worker does not hold the context.
  std::shared_ptr<ContextState> find(ContextId id) const;
  /// Like `find`, but throws `UsageError` instead of returning null.
  std::shared_ptr<ContextState> require(ContextId id) const;
  std::optional<ContextId> current() const;
  std::size_t size() const;

  /// Releases the contexts that `list` shows to have ended, and forwards it to the workers called in them from here.
  void release_ended(const OpenContexts& list);

  ContextRef record_call(int callee) override;
  std::shared_ptr<void> enter(ContextRef context) override;
  std::uint64_t record_send(ContextRef context, const Tensor& tensor) override;
  Edge record_receive(const Route& route, std::uint64_t send_id, const Tensor& tensor) override;
  void release_all() override;

 private:
  struct Entry {
    std::shared_ptr<ContextState> state = std::make_shared<ContextState>();
    std::set<int> contacted;
  };

  Core& core_;
  mutable std::mutex mutex_;
  std::map<ContextId, Entry> entries_;
  /// The latest list from each owner, by rank.
  std::map<int, OpenContexts> lists_;
  std::atomic<PassId> last_pass_;
  /// The contexts that each thread has entered, oldest first. The last is the thread's current context.
  std::multimap<std::uint64_t, ContextId> entered_;
  bool closed_ = false;
};

}  // namespace gradsync::detail::remote
