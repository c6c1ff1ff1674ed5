// The public `Step`, which reads the `StepResult` of a Reducer's last pass.
#include <gradsync/reducer.hpp>

#include "comm/base/reject.hpp"
#include "reducer/reducer_core.hpp"

namespace gradsync {
namespace {

/// Holds a Reducer's lock, and makes sure that the pass which is asked about is still its last.
class StepQuery {
 public:
  StepQuery(const std::weak_ptr<detail::ReducerCore>& reducer, std::uint64_t pass, const char* call)
      : core_(reducer.lock()), pass_(pass), call_(call) {
    if (core_) core_->runner.require_own("Step");
    if (!core_ || !acquire()) reject_over();
  }

  detail::ReducerCore* operator->() const { return core_.get(); }
  [[nodiscard]] const detail::StepResult& result() const { return core_->runner.result(); }
  [[nodiscard]] const detail::Window& window() const { return core_->runner.window(); }

  /// Waits for the pass's operations without the lock, so that it holds up no other thread. Returns false if another
  /// thread has begun the next pass meanwhile.
  bool wait() {
    const detail::Ticket last = result().last;
    lock_.unlock();
    // An elastic job has waited for a step that it has committed, and a later failure must not interrupt the update.
    if (!core_->is_updating) core_->backend->synchronize(last);
    if (!acquire()) return false;
    core_->runner.read_outcome(lock_);
    return true;
  }

  void synchronize() {
    if (!wait()) reject_over();
  }

  const detail::StepAgreement::Outcome& outcome() {
    if (result().outcome_pending) synchronize();
    return result().outcome;
  }

  bool reduced() { return result().sync && !outcome().skipped; }

  StepStatistics statistics(const char* call) {
    if (!core_->timer) detail::reject("{}: it needs ReducerOptions::record_timings", call);
    synchronize();
    StepStatistics all = core_->runner.without_lock(lock_, [&] { return core_->timer->statistics(call); });
    if (core_->collectives.sparse && result().sync) all.sparse_bytes = core_->collectives.sparse->sent_bytes();
    return all;
  }

 private:
  bool acquire() {
    lock_ = core_->runner.lock();
    return core_->runner.pass_number() == pass_;
  }

  [[noreturn]] void reject_over() const {
    detail::reject("Step::{}: this step is over; its Reducer has begun another pass, or is gone", call_);
  }

  std::shared_ptr<detail::ReducerCore> core_;
  std::uint64_t pass_;
  const char* call_;
  detail::StepRunner::Lock lock_;
};

}  // namespace

Step::Step(std::weak_ptr<detail::ReducerCore> core, std::uint64_t pass) : core_(std::move(core)), pass_(pass) {}

bool Step::reduced() const { return StepQuery(core_, pass_, "reduced").reduced(); }
std::int64_t Step::number() const { return StepQuery(core_, pass_, "number").outcome().step.value_or(0); }
double Step::total_weight() const { return StepQuery(core_, pass_, "total_weight").outcome().total_weight; }
void Step::synchronize() const { StepQuery(core_, pass_, "synchronize").wait(); }
std::size_t Step::collectives() const { return StepQuery(core_, pass_, "collectives").result().collectives; }
StepStatistics Step::statistics() const { return StepQuery(core_, pass_, "statistics").statistics("Step::statistics"); }
std::vector<BucketTiming> Step::timings() const {
  return StepQuery(core_, pass_, "timings").statistics("Step::timings").buckets;
}

bool Step::used(ParameterId id) const {
  StepQuery step(core_, pass_, "used");
  step->table.check_id("Step::used", id);
  if (!step.result().sync) return step.window().used(id);
  if (step.outcome().skipped) return false;
  if (step.window().used(id) || !step->options.find_unused_parameters) return true;
  if (!step->collectives.used_map) return false;
  step.synchronize();
  return step->collectives.used_map->used_anywhere(id);
}

Gradient Step::gradient(ParameterId id) const {
  const StepQuery step(core_, pass_, "gradient");
  step->table.check_dense("Step::gradient", id);
  return step->store.result(id, step.window().local(id), step.result().sync);
}

SparseRows Step::rows(ParameterId id) const {
  const StepQuery step(core_, pass_, "rows");
  step->table.check_sparse("Step::rows", id);
  if (!step.result().sync) detail::reject("Step::rows: this pass reduced nothing");
  return step->collectives.sparse->table(id).result();
}

GradientNorm Step::norm() const {
  StepQuery step(core_, pass_, "norm");
  if (!step->collectives.norm) detail::reject("Step::norm: it needs ReducerOptions::compute_norm");
  step.synchronize();
  if (!step.reduced()) detail::reject("Step::norm: this pass reduced nothing");
  return step->collectives.norm->value();
}

}  // namespace gradsync
