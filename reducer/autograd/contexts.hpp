// Which contexts a worker holds, and how they end.
//
// The worker that made a context *owns* it. When one ends, the owner sends its *ledger* to every worker that it has
// called in it, and they pass it on likewise. A ledger says of all the owner's contexts so far which are still open, so
// keeping the latest from each owner is enough to turn away any request that arrives after its context has ended.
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
  /// Ascending.
  std::vector<ContextId> open{};
};

/// Thread-safe. It lives in the core, and as long.
class Contexts final : public Tracker {
 public:
  explicit Contexts(Core& core);

  Core& core() { return core_; }

  ContextId begin();
  void end(ContextId id);
  PassId next_pass() { return ++last_pass_; }

  /// Null if this worker does not hold it.
  std::shared_ptr<ContextState> find(ContextId id) const;
  /// Rejects it in that case.
  std::shared_ptr<ContextState> require(ContextId id) const;
  std::optional<ContextId> current() const;
  std::size_t size() const;

  /// Ends the contexts that the ledger shows to have ended, here and on the workers that they have reached from here.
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
  /// By owner.
  std::map<int, OpenContexts> lists_;
  std::atomic<PassId> last_pass_;
  /// By thread, oldest first.
  std::multimap<std::uint64_t, ContextId> entered_;
  bool closed_ = false;
};

}  // namespace gradsync::detail::remote
