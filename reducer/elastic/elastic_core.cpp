#include "reducer/elastic/elastic_core.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "comm/device/transfer.hpp"

namespace gradsync::detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ReducerProgress, step, plan)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(JobProgress, step, batch, has_trained, has_ended_early, reducers)

namespace {

ProcessGroup make_group_of_one(InitOptions options) {
  options.rank = 0;
  options.size = 1;
  options.store = memory_store();
  return init(options);
}

Report report_of(const GroupError& error) {
  return {error.what(), error.culprits(), dynamic_cast<const TimeoutError*>(&error) != nullptr};
}

}  // namespace

ElasticCore::ElasticCore(const ElasticOptions& options)
    : options_(options),
      membership_(options.init),
      group_(make_group_of_one(options.init)),
      state_(options.init.device, checked_timeout(options.init.timeout)),
      progress_{options.first_step, options.first_batch.value_or(options.first_step * membership_.size())} {
  if (options.recovery > Recovery::shrink)
    reject("ElasticJob: {} is not a Recovery", static_cast<int>(options.recovery));
  if (options.min_size < 1 || options.min_size > membership_.size())
    reject("ElasticJob: min_size is {}, and not from 1 to the world size, {}", options.min_size, membership_.size());
  if (options.first_step < 0) reject("ElasticJob: first_step is {}", options.first_step);
  options_.replacement_timeout = checked_timeout(options.replacement_timeout);
}

ElasticCore::~ElasticCore() {
  if (!has_left_ && std::uncaught_exceptions() == 0) membership_.confirm_report();
  leave("its ElasticJob was destroyed");
}

KeptState& ElasticCore::state_to_add_to() {
  if (phase_ != Phase::registering) reject("keep: the job has started; register everything before the first step");
  return state_;
}

void ElasticCore::keep(const Reducer& reducer) {
  state_to_add_to();
  const auto& core = ReducerAccess::core(reducer);
  if (!core || core->backend->context().failure.get() != &failure())
    reject("keep: the Reducer must have been made on this job's `group()`");
  if (std::ranges::count(reducers_, core, &KeptReducer::core) > 0) reject("keep: the Reducer is registered already");
  reducers_.emplace_back(core);
  progress_.reducers.emplace_back();
}

std::uint64_t ElasticCore::collectives() const {
  const Backend& backend = Access::backend(group_);
  std::uint64_t count = backend.collectives() + backend.others_collectives();
  for (const KeptReducer& reducer : reducers_) {
    if (const auto core = reducer.core()) count += core->backend->collectives();
  }
  return count;
}

Note ElasticCore::note(Report failure) const {
  return {holding_, progress_.step, progress_.has_trained, false, std::move(failure)};
}

void ElasticCore::set_phase(Phase phase) {
  phase_ = phase;
  for (const KeptReducer& reducer : reducers_) {
    if (const auto core = reducer.core()) core->is_updating = phase == Phase::updating;
  }
}

std::optional<Turn> ElasticCore::next(std::int64_t end) {
  if (phase_ == Phase::over) {
    if (membership_.epoch().state == Epoch::State::finished) return no_more_steps(end);
    reject("next: this process has left the job");
  }
  if (phase_ == Phase::computing) reject("next: the step has had neither `commit` nor `retry`");
  try {
    if (phase_ == Phase::updating) end_step();
    if (phase_ == Phase::registering) start();
    while (!membership_.epoch().has_ended()) {
      try {
        if (!must_regroup(end)) break;
        if (membership_.epoch().has_ended()) break;
      } catch (const GroupError& error) {
        recover(report_of(error));
        continue;
      }
      recover({});
    }
    if (membership_.epoch().has_ended()) {
      set_phase(Phase::over);
      return no_more_steps(end);
    }
    state_.take_snapshot();
  } catch (const std::exception& error) {
    // The caller may now save its state, which must be that of a whole step.
    if (holding_ == Holding::whole) state_.restore_snapshot();
    leave(error.what());
    throw;
  }
  is_last_step_ = false;
  set_phase(Phase::computing);
  return Turn{progress_.step, group_.rank(), group_.size(), progress_.batch + group_.rank(),
              membership_.epoch().number};
}

std::nullopt_t ElasticCore::no_more_steps(std::int64_t end) const {
  if (const std::int64_t last = membership_.epoch().step; end > last) {
    reject(
        "the job in this store has finished already after {} steps, and cannot go on to {}. A job has one loop over "
        "its steps, and needs a store of its own",
        last, end);
  }
  return std::nullopt;
}

void ElasticCore::commit() {
  if (phase_ != Phase::computing) reject("commit: no step is waiting for it; call `next` first");
  Backend& backend = Access::backend(group_);
  if (backend.capabilities().needs_step_token) backend.synchronize(backend.submit({.device = group_.device()}));
  committed_ = progress_.reducers;
  for (std::size_t index = 0; index < reducers_.size(); ++index) reducers_[index].update(committed_[index]);
  collectives_at_commit_ = collectives();
  holding_ = Holding::nothing;
  set_phase(Phase::updating);
}

void ElasticCore::retry() {
  if (phase_ != Phase::computing && phase_ != Phase::updating) reject("retry: no step is running");
  // The error may have been that of a group which the caller has split from this one.
  failure().record({fmt::format("rank {} has given up step {}", group_.rank(), progress_.step)});
  set_phase(Phase::between_steps);
}

void ElasticCore::end_early() {
  if (phase_ != Phase::computing && phase_ != Phase::updating) reject("end_early: no step is running");
  is_last_step_ = true;
}

bool ElasticCore::reports() const {
  if (membership_.epoch().state != Epoch::State::finished)
    reject("reports: the job has not finished. To stop before its end, call `end_early` and do not leave the loop");
  return membership_.has_finished_first();
}

void ElasticCore::leave(const std::string& reason) noexcept {
  has_left_ = true;
  if (phase_ == Phase::registering || phase_ == Phase::over) return;
  set_phase(Phase::over);
  Note last = note({reason});
  last.leaves = true;
  membership_.leave(last);
  failure().record({fmt::format("rank {} has left: {}", group_.rank(), reason), {group_.rank()}});
}

void ElasticCore::start() {
  const bool shrinks = options_.recovery == Recovery::shrink;
  MembershipRules rules{membership_.size(), shrinks ? options_.min_size : membership_.size(), shrinks,
                        checked_timeout(options_.init.timeout), options_.replacement_timeout};
  rules.fingerprint = mix(state_.fingerprint(), rules.size, rules.min_size, shrinks, options_.init.device.is_host());
  for (const KeptReducer& reducer : reducers_) rules.fingerprint = mix(rules.fingerprint, reducer.fingerprint());
  set_phase(Phase::between_steps);
  // Whatever still used the group of one would train alone.
  failure().record(
      {"this group was an ElasticJob's only until its first step. Register each Reducer with `keep`, and "
       "call `group()` in each step"});
  membership_.join(rules);
  const auto joined_at = Clock::now();
  enter_epochs();
  if (membership_.has_losses() && !membership_.epoch().has_ended()) log_recovery(joined_at);
}

void ElasticCore::end_step() {
  if (collectives() != collectives_at_commit_) {
    reject(
        "step {} has issued a collective after `commit`, which in PyTorch is the optimiser's step. Move it before "
        "that. If it failed, no rank would be left with a whole state",
        progress_.step);
  }
  progress_ = {progress_.step + 1, progress_.batch + group_.size(), true, is_last_step_, std::move(committed_)};
  holding_ = Holding::whole;
  state_.drop_snapshot();
  set_phase(Phase::between_steps);
}

bool ElasticCore::must_regroup(std::int64_t end) {
  failure().refresh_and_check();
  if (progress_.step >= end || progress_.has_ended_early) {
    // No rank may go before all have the last step, since one that lacks it needs another's state.
    group_.barrier();
    membership_.finish(end);
    return true;
  }
  if (!newcomer_flag_) return false;
  newcomer_flag_->values<std::uint8_t>()[0] = group_.rank() == 0 && membership_.has_newcomer() ? 1 : 0;
  newcomer_flag_->reduce({.what = "looking for newcomers", .step = progress_.step});
  return newcomer_flag_->values<std::uint8_t>()[0] != 0;
}

void ElasticCore::recover(Report report) {
  leave_group();
  const Note own = note(std::move(report));
  membership_.move_on(own);
  const auto failed_at = membership_.failed_at();
  enter_epochs();
  if (!membership_.epoch().has_ended()) log_recovery(failed_at);
}

void ElasticCore::leave_group() {
  // A healthy group is left in silence, because the other ranks are leaving it at the same point.
  Access::backend(group_).quiesce(Backend::Releasing::no);
  for (const KeptReducer& reducer : reducers_) reducer.leave_group();
  if (!failure().memory_at_risk()) return;
  for (const KeptReducer& reducer : reducers_) keep_forever(std::make_shared<LastingMemory>(reducer.memory()));
  throw std::runtime_error("an operation of its failed group cannot be stopped: " + failure().report().message);
}

void ElasticCore::enter_epochs() {
  while (!membership_.epoch().has_ended()) {
    try {
      leave_group();
      // The caller's update, or the loading of its weights, may be on any stream.
      wait_for_device(group_.device(), checked_timeout(options_.init.timeout));
      // NOLINTNEXTLINE(misc-const-correctness): it is moved from
      ProcessGroup old_group = std::exchange(group_, membership_.make_group());
      discard(std::make_shared<std::pair<ProcessGroup, std::unique_ptr<HostExchange>>>(std::move(old_group),
                                                                                       std::move(newcomer_flag_)));
      share_state();
      for (std::size_t index = 0; index < reducers_.size(); ++index)
        discard(reducers_[index].move_to(group_, progress_.reducers[index]));
      state_.wait();
      if (group_.size() < membership_.size())
        newcomer_flag_ = std::make_unique<HostExchange>(Access::backend(group_), 1, DType::u8);
      return;
    } catch (const GroupError& error) {
      leave_group();
      membership_.move_on(note(report_of(error)));
    }
  }
}

void ElasticCore::share_state() {
  const Epoch& epoch = membership_.epoch();
  const bool is_source = group_.rank() == epoch.source;
  const bool receives = std::ranges::count(epoch.receivers, group_.rank()) > 0;
  if (!receives) {
    state_.restore_snapshot();
    holding_ = Holding::whole;
  }
  const std::string own = is_source ? nlohmann::json(progress_).dump() : "";
  const JobProgress progress = nlohmann::json::parse(broadcast_bytes(group_, epoch.source, own, true));
  const bool is_sent = !epoch.receivers.empty();
  // Saving and loading a large state take much longer than a step.
  const auto with_more_time = [&](auto call) {
    const TimeoutExtension extension(group_, options_.replacement_timeout);
    return call();
  };
  std::string packed = is_sent && is_source ? with_more_time([&] { return state_.pack(); }) : "";
  if (is_sent) packed = broadcast_bytes(group_, epoch.source, packed, receives);
  if (receives) {
    // A rank that is a step behind has played that step's first part, so its own forward state is the right one.
    if (progress.step == progress_.step) state_.restore_snapshot();
    const bool is_new = holding_ == Holding::initial && progress.has_trained;
    holding_ = Holding::nothing;
    state_.drop_snapshot();
    with_more_time([&] { state_.unpack(packed, is_new); });
    holding_ = Holding::whole;
  }
  progress_ = progress;
}

void ElasticCore::log_recovery(Clock::time_point failed_at) {
  const Epoch& epoch = membership_.epoch();
  std::vector<std::string> causes;
  for (const Loss& loss : membership_.take_losses()) causes.push_back(describe(loss));
  if (group_.rank() != epoch.source) return;
  if (causes.empty()) causes.push_back(epoch.reason.empty() ? "newcomers have arrived" : epoch.reason);
  Access::backend(group_).context().log.warn(
      "{}; going on from step {} with {} rank{}, after {:.3f} s", fmt::join(causes, ", "), progress_.step,
      group_.size(), group_.size() == 1 ? "" : "s", std::chrono::duration<double>(Clock::now() - failed_at).count());
}

void ElasticCore::discard(std::shared_ptr<void> garbage) {
  // Freeing device memory waits for the device, which must not happen beside a collective of the new group.
  if (!group_.device().is_host()) return;
  discarding_.remove_if(
      [](const auto& one) { return one.wait_for(std::chrono::seconds(0)) == std::future_status::ready; });
  discarding_.push_back(std::async(std::launch::async, [held = std::move(garbage)]() mutable { held.reset(); }));
}

}  // namespace gradsync::detail
