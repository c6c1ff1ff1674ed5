// The public handles. They only lock and forward.
#include <gradsync/reducer.hpp>

#include "comm/base/fork.hpp"
#include "comm/base/reject.hpp"
#include "reducer/step/step_runner.hpp"

namespace gradsync {
namespace {

/// Holds the core's mutex until the end of the expression that uses it.
class Locked {
 public:
  explicit Locked(detail::ReducerCore& core) : lock_(core.mutex), core_(&core) {}
  detail::ReducerCore* operator->() const { return core_; }

 private:
  std::lock_guard<std::mutex> lock_;
  detail::ReducerCore* core_;
};

/// What a Reducer's `core_` points to. The mark of a fork lies just ahead of the mutex, which every hook touches
/// anyway.
struct TrackedCore final : detail::Inheritable, detail::ReducerCore {
  using ReducerCore::ReducerCore;

  static const TrackedCore& of(const ReducerCore& core) { return static_cast<const TrackedCore&>(core); }
};

/// A hook calls this directly, because a call of the exported `Reducer::core` cannot be inlined.
[[gnu::always_inline]] inline detail::ReducerCore& usable(const std::shared_ptr<detail::ReducerCore>& core) {
  if (!core) [[unlikely]]
    detail::reject("this Reducer has been moved from");
  TrackedCore::of(*core).require_own("Reducer");
  return *core;
}

}  // namespace

Reducer::Reducer(const ProcessGroup& group, std::vector<Parameter> parameters, const ReducerOptions& options) {
  detail::Backend& parent = detail::Access::backend(group);
  parent.require_own("Reducer");
  const auto core = std::make_shared<TrackedCore>(parent, std::move(parameters), options);
  detail::Inheritable::track(core);
  core_ = core;
}

Reducer::~Reducer() = default;
Reducer::Reducer(Reducer&& other) noexcept = default;
Reducer& Reducer::operator=(Reducer&& other) noexcept = default;

detail::ReducerCore& Reducer::core() const { return usable(core_); }

// These never change, so they take no lock and never wait behind a launch.
Gradient Reducer::gradient(ParameterId id) const { return core().gradient(id); }
Allocation Reducer::arena() const { return core().arena(); }
Shard Reducer::shard(ParameterId id, std::optional<int> rank) const { return core().shard(id, rank); }
Allocation Reducer::norm_buffer() const { return core().norm_buffer(); }
Allocation Reducer::skip_flag() const { return core().skip_flag(); }

void Reducer::zero_gradients(const StreamOptions& options) { Locked(core())->zero_gradients(options); }
void Reducer::begin(const PassOptions& options) { Locked(core())->begin(options); }
[[gnu::hot]] void Reducer::mark_ready(ParameterId id, const HookOptions& options) {
  Locked(usable(core_))->mark_ready(id, options);
}
void Reducer::mark_unused(ParameterId id) { Locked(core())->mark_unused(id); }
void Reducer::cancel() { Locked(core())->cancel(); }
Plan Reducer::plan() const { return Locked(core())->plan(); }

Work Reducer::allgather_shards(BufferList parameters, const StreamOptions& options) {
  return Locked(core())->allgather_shards(parameters, options);
}

Step Reducer::finish(const StreamOptions& options) {
  const Locked locked(core());
  locked->finish(options);
  return {core_, locked->pass_number()};
}

Step Reducer::abandon(const StreamOptions& options) {
  const Locked locked(core());
  locked->abandon(options);
  return {core_, locked->pass_number()};
}

std::optional<Step> Reducer::join(const StreamOptions& options) {
  const Locked locked(core());
  return locked->join(options) ? std::optional(Step(core_, locked->pass_number())) : std::nullopt;
}

Step::Step(std::weak_ptr<detail::ReducerCore> core, std::uint64_t pass) : core_(std::move(core)), pass_(pass) {}

std::shared_ptr<detail::ReducerCore> Step::core(const char* call) const {
  auto core = core_.lock();
  if (core) TrackedCore::of(*core).require_own("Step");
  if (!core || Locked(*core)->pass_number() != pass_) {
    detail::reject("Step::{}: this step is over; its Reducer has begun another pass, or is gone", call);
  }
  return core;
}

bool Step::reduced() const { return Locked(*core("reduced"))->reduced(); }
std::int64_t Step::number() const { return Locked(*core("number"))->number(); }
double Step::total_weight() const { return Locked(*core("total_weight"))->total_weight(); }
bool Step::used(ParameterId id) const { return Locked(*core("used"))->used(id); }
Gradient Step::gradient(ParameterId id) const { return Locked(*core("gradient"))->result(id); }
void Step::synchronize() const { Locked(*core("synchronize"))->synchronize(); }
std::size_t Step::collectives() const { return Locked(*core("collectives"))->collectives(); }
std::vector<BucketTiming> Step::timings() const {
  return Locked(*core("timings"))->statistics("Step::timings").buckets;
}
StepStatistics Step::statistics() const { return Locked(*core("statistics"))->statistics("Step::statistics"); }
GradientNorm Step::norm() const { return Locked(*core("norm"))->norm(); }

}  // namespace gradsync
