#include "reducer/step/step_runner.hpp"

#include <algorithm>

#include "comm/base/reject.hpp"
#include "comm/device/current_stream.hpp"
#include "comm/group/submit.hpp"
#include "reducer/buckets/options.hpp"

namespace gradsync::detail {
namespace {

// A pass can be captured in a CUDA graph only if the host decides nothing in it that a replay would need.

/// Returns whether a pass that begins on `stream` is captured, and rejects one that cannot be. `needs_warm_up` says
/// that the pass is synchronised, and that no step has run with the final plan yet.
bool check_capture(const StepRunner::Parts& parts, Stream stream, bool needs_warm_up) {
  const ReducerOptions& options = parts.options;
  if (!captures(parts.backend, "begin", stream)) return false;
  for (const auto& [set, option] : {std::pair{options.find_unused_parameters, "find_unused_parameters"},
                                    {options.step_agreement, "step_agreement"},
                                    {options.record_timings, "record_timings"},
                                    {quantizes(options), "the 8-bit wire"},
                                    {options.comm_hook.reduce != nullptr, "comm_hook"},
                                    {parts.table.any_sparse(), "a sparse parameter"}}) {
    if (set)
      reject("begin: a pass cannot be captured in a CUDA graph with {}, which needs the host in every step", option);
  }
  if (needs_warm_up) {
    reject(
        "begin: a step cannot be captured in a CUDA graph until one has run with the final plan; run two steps first");
  }
  return true;
}

/// Rejects `call` unless `stream` is being captured exactly if the pass is.
void require_same_capture(const Backend& backend, const char* call, Stream stream, bool pass_captured) {
  if (captures(backend, call, stream) == pass_captured) return;
  reject(
      "{}: the stream is {}being captured in a CUDA graph, but this pass began {} one; capture from `begin` to "
      "`finish`",
      call, pass_captured ? "not " : "", pass_captured ? "inside" : "outside");
}

}  // namespace

StepRunner::StepRunner(Parts parts)
    : on_device_(!parts.backend.context().device.is_host()),
      checks_hooks_(parts.options.storage == Storage::staged || parts.table.any_sparse()),
      has_comm_hook_(parts.options.comm_hook.reduce != nullptr),
      failure_(*parts.backend.context().failure),
      parts_(std::move(parts)),
      window_(parts_.table),
      queue_({}, 0) {
  std::erase(parts_.observers, nullptr);
  if (parts_.options.bucket_results) failure_.add_notifier(partial_step_);
  copies_.loads.reserve(parts_.table.size());
  set_plan(parts_.rebuilder.first_plan());
  warm_up({"making a Reducer"});
  context().recorder->report_progress(context().comm_id, [this] { return progress(); });
}

StepRunner::~StepRunner() {
  context().recorder->report_progress(context().comm_id, {});
  if (in_pass() && result_.last != 0) fail("destroyed its Reducer after a bucket was launched");
  parts_.backend.quiesce(Backend::Releasing::yes);
}

template <class Call>
void StepRunner::or_fail(Lock& lock, Call call) {
  try {
    call();
  } catch (...) {
    failure_.record_current_exception(context().rank);
    throw_failure(lock);
  }
}

// This waits for the backend first, because the caller may free the gradients as soon as it sees the error.
void StepRunner::throw_failure(Lock& lock) {
  without_lock(lock, [&] {
    parts_.backend.quiesce(Backend::Releasing::no);
    failure_.check();
  });
  std::abort();  // Not reached: only a group that has failed gets here.
}

void StepRunner::fail(std::string_view cause) const {
  failure_.record({fmt::format("step {} failed: rank {} {}", step_, context().rank, cause), {context().rank}});
}

void StepRunner::require_pass(const char* call) const {
  if (!in_pass()) reject("{}: no pass is running; call `begin` first", call);
}

void StepRunner::require_backward(const char* call) const {
  require_pass(call);
  if (phase_ != Phase::in_backward) reject("{}: `next_bucket` has ended this pass's backward; call `finish`", call);
}

void StepRunner::require_agreement(const char* call) const {
  if (!parts_.collectives.agreement) reject("{}: it needs ReducerOptions::step_agreement", call);
}

void StepRunner::check_stream(const char* call, Stream stream) const {
  if (on_device_) require_same_capture(parts_.backend, call, stream, pass_.captured);
}

void StepRunner::set_plan(Plan plan) {
  queue_ = BucketQueue(std::move(plan), parts_.table.size());
  parts_.reduction.set_plan(queue_.plan());
  context().log.info("{} parameters in {} buckets", parts_.table.size(), queue_.plan().buckets.size());
  warmed_up_ = false;
}

void StepRunner::update_plan(Lock& lock) {
  if (!parts_.rebuilder.awaits_order()) return;
  auto plan = without_lock(lock, [&] {
    parts_.backend.synchronize(last_token_);
    return parts_.rebuilder.take_new_plan();
  });
  if (plan) set_plan(std::move(*plan));
}

std::int64_t StepRunner::next_step() {
  Lock held = lock();
  without_lock(held, [&, last = result().last] { parts_.backend.synchronize(last); });
  read_outcome(held);
  return step_;
}

Plan StepRunner::plan() {
  Lock held = lock();
  update_plan(held);
  return queue_.plan();
}

// This is not part of `set_plan`, because it is collective and any one rank may ask for the plan.
void StepRunner::warm_up(Label label) {
  const auto list = [&] {
    std::vector<const Operation*> operations;
    for (std::size_t index = 0; index < queue_.plan().buckets.size(); ++index) {
      std::ranges::copy(parts_.reduction.sample(describe_bucket(index, {.abandoned = true})),
                        std::back_inserter(operations));
    }
    operations.push_back(&parts_.collectives.guard.operation());
    return operations;
  };
  parts_.backend.warm_up(list, label);
  warmed_up_ = true;
}

// A parameter that one rank does not use, or a step that it abandons, delays that rank's buckets until `finish`. Other
// collectives in the same order would then overtake them on that rank alone. So such a Reducer overlaps only once a
// step has shown that there are none.
bool StepRunner::overlap_is_at_risk() const {
  const ReducerOptions& options = parts_.options;
  return (options.find_unused_parameters || options.step_agreement) && parts_.backend.capabilities().shares_order;
}

void StepRunner::note_interleaving() {
  if (parts_.backend.others_collectives() != pass_.others_collectives) {
    if (interleaved_ != true && overlap_is_at_risk()) {
      context().log.info("step {} had other collectives among its buckets, so later steps do not overlap", step_);
    }
    interleaved_ = true;
  } else if (!interleaved_ && contribution().counts()) {
    interleaved_ = false;
  }
}

void StepRunner::read_outcome(Lock& lock) {
  if (!result_.outcome_pending) return;
  StepAgreement::Outcome agreed = without_lock(lock, [&] {
    parts_.backend.synchronize(last_token_);
    return parts_.collectives.agreement->outcome();
  });
  if (!agreed.step) agreed.step = result_.outcome.step;
  step_ = agreed.step.value_or(0) + 1;
  result_.outcome = agreed;
  result_.outcome_pending = false;
}

void StepRunner::begin(const PassOptions& options) {
  failure_.refresh();
  Lock held = lock_or_throw();
  if (in_pass()) reject("begin: a pass is running already; call `finish` or `cancel` first");
  if (options.step || options.weight != 1) {
    require_agreement(options.step ? "begin with a step number" : "begin with a weight");
    StepAgreement::check(options);
  }
  read_outcome(held);
  start_pass(held, options.sync, options.stream, {options.step.value_or(step_), options.weight});
}

void StepRunner::start_pass(Lock& lock, bool sync, std::optional<Stream> named, const StepAgreement::RankInput& input) {
  const Stream stream = stream_or_current(named, context().device);
  const bool captured = on_device_ && check_capture(parts_, stream, sync && !ran_final_plan_);
  if (sync) update_plan(lock);
  step_ = input.step.value_or(step_);
  if (sync && !warmed_up_) without_lock(lock, [&] { warm_up({.what = "connecting for the new plan", .step = step_}); });

  phase_ == Phase::between_windows ? window_.reset() : window_.begin_pass();
  if (phase_ == Phase::between_windows && parts_.collectives.sparse) parts_.collectives.sparse->clear();
  queue_.reset();
  pass_ = {.stream = stream,
           .captured = captured,
           .overlap = parts_.options.overlap && !(overlap_is_at_risk() && interleaved_.value_or(true)),
           .has_final_plan = parts_.rebuilder.is_final(),
           .input = input,
           .own_collectives = own_collectives(),
           .others_collectives = parts_.backend.others_collectives()};
  result_ = {.sync = sync,
             .buckets = std::move(result_.buckets),
             .outcome = {step_, sync ? static_cast<double>(context().size) : 0}};
  result_.buckets.assign(sync ? queue_.plan().buckets.size() : 0, 0);
  ++pass_number_;
  phase_ = Phase::in_backward;
  or_fail(lock, [&] {
    for (StepObserver* observer : parts_.observers)
      observer->begin({sync, captured, input.weight, queue_.plan()}, stream);
  });
}

[[gnu::cold]] void StepRunner::fail_hook(Lock& lock, ParameterId id, Window::HookResult hook) {
  const ParameterTable& table = parts_.table;
  if (hook == Window::HookResult::one_too_many) {
    fail(
        fmt::format("marked {} ready {} times in one pass, but its `hooks` is {}. For a tied weight or a recomputed "
                    "layer, declare how often its hook fires",
                    table.quoted(id), std::int64_t{table[id].hooks} + 1, table[id].hooks));
  } else {
    fail(fmt::format("marked {} ready after marking it unused", table.quoted(id)));
  }
  throw_failure(lock);
}

[[gnu::noinline]] void StepRunner::check_hook(ParameterId id, const HookOptions& options) const {
  const ParameterTable& table = parts_.table;
  table.check_id("mark_ready", id);
  require_backward("mark_ready");
  if (options.rows.has_value() != table.is_sparse(id) || (options.rows && options.gradient)) {
    reject("mark_ready: {} is {}", table.quoted(id),
           table.is_sparse(id) ? "sparse, so every hook takes `rows`, and no `gradient`"
                               : "not sparse, so it takes no `rows`; see Parameter::sparse_rows");
  }
  if (options.rows) return parts_.collectives.sparse->table(id).check(*options.rows);
  if (options.gradient.has_value() != (parts_.options.storage == Storage::staged)) {
    reject("mark_ready: {} was given {} `gradient`, but Storage::staged, and only it, takes one with every hook",
           table.quoted(id), options.gradient ? "a" : "no");
  }
  if (options.gradient) GradientStore::check("mark_ready", table, id, *options.gradient, context().device);
}

// A layer's backward has emptied the CPU caches by the time its hook fires, so a hook's cost is its cache misses. The
// functions marked hot are laid out together to reduce them.
[[gnu::hot]] void StepRunner::mark_ready(ParameterId id, const HookOptions& options) {
  Lock held = lock_or_throw();
  if (id >= window_.size() || phase_ != Phase::in_backward || checks_hooks_ || options.gradient || options.rows)
      [[unlikely]]
    check_hook(id, options);

  // Each launch waits for the stream of the pass. Any other stream must be waited for now, while it is known.
  const Stream stream = options.stream.value_or(pass_.stream);
  const bool other_stream = on_device_ && (stream != pass_.stream || is_per_thread(stream));
  if (other_stream) [[unlikely]]
    check_stream("mark_ready", stream);

  using enum Window::HookResult;
  const Window::HookResult hook = window_.fire(id, options.gradient ? options.gradient->data : nullptr);
  if (hook == one_too_many || hook == declared_unused) fail_hook(held, id, hook);
  if (options.rows) [[unlikely]]
    or_fail(held, [&] { parts_.collectives.sparse->table(id).add(*options.rows, stream); });
  if (other_stream) parts_.backend.wait_stream(stream, pass_.captured);
  for (StepObserver* observer : parts_.observers)
    observer->hook(id, stream, options.rows ? std::optional(options.rows->indices.count) : std::nullopt);
  if (hook == last) add_to_bucket(held, id);
}

void StepRunner::mark_unused(ParameterId id) {
  Lock held = lock_or_throw();
  parts_.table.check_id("mark_unused", id);
  require_backward("mark_unused");
  if (!parts_.options.find_unused_parameters) reject("mark_unused: it needs find_unused_parameters");
  if (window_.fired_in_pass(id)) reject("mark_unused: {} has been marked ready in this pass", parts_.table.quoted(id));
  if (window_.declare_unused(id)) add_to_bucket(held, id);
}

[[gnu::noinline]] void StepRunner::bucket_is_full(Lock& lock, std::size_t index) {
  for (StepObserver* observer : parts_.observers) observer->bucket_ready(index);
  if (pass_.overlap) or_fail(lock, [&] { launch_full_buckets(); });
}

BucketLaunch StepRunner::describe_bucket(std::size_t index, const Contribution& contribution) {
  copies_.loads.clear();
  copies_.stores.clear();
  for (const ParameterId id : queue_.plan().buckets[index].parameters) {
    parts_.store.add_copies(id, window_.local(id), contribution, copies_);
  }
  const auto& agreement = parts_.collectives.agreement;
  return {index,
          copies_,
          agreement ? agreement->weights() : nullptr,
          contribution.weight,
          {"bucket", static_cast<std::int64_t>(index), step_},
          pass_.captured};
}

void StepRunner::launch_full_buckets() {
  while (const auto index = queue_.take()) {
    check_stream("launching a bucket", pass_.stream);
    send_weight_once();
    if (on_device_) parts_.backend.wait_stream(pass_.stream, pass_.captured);
    BucketLaunch bucket = describe_bucket(*index, contribution());
    for (StepObserver* observer : parts_.observers) observer->bucket_launching(bucket);
    result_.buckets[*index] = parts_.reduction.launch(bucket);
    result_.last = std::max(result_.last, result_.buckets[*index]);
    if (parts_.options.bucket_results) seal_bucket(bucket);
    context().log.debug("step {}: bucket {} is launched", step_, *index);
  }
}

void StepRunner::seal_bucket(const BucketLaunch& bucket) {
  if (parts_.backend.capabilities().needs_step_token) {
    const auto dense_result = [&](ParameterId id) { return parts_.table.is_sparse(id) ? Buffer() : result_of(id); };
    result_.last = parts_.collectives.guard.submit_for_bucket(queue_.plan().buckets[bucket.index].parameters,
                                                              dense_result, bucket.label, pass_.captured);
  } else if (on_device_ && result_.buckets[bucket.index] == 0) {
    submit_empty_operation();
  }
  result_.buckets[bucket.index] = result_.last;
}

// The weight is sent only just before the first launch, so that until then `cancel` affects no other rank.
void StepRunner::send_weight_once() {
  const auto& agreement = parts_.collectives.agreement;
  if (agreement && result_.last == 0) result_.last = agreement->send_weight(pass_.input, step_);
}

void StepRunner::check_nothing_missing(Lock& lock) {
  std::size_t missing = 0;
  ParameterId first = 0;
  for (ParameterId id = 0; id < parts_.table.size(); ++id) {
    if (!window_.used(id) && missing++ == 0) first = id;
  }
  if (missing == 0) return;
  fail(fmt::format("has no gradient for {}{}. If a step may leave parameters out, set find_unused_parameters",
                   parts_.table.quoted(first), missing > 1 ? fmt::format(" (and {} more)", missing - 1) : ""));
  throw_failure(lock);
}

// If a pass submitted nothing after its last hook, this gives the stream of `finish` an operation to wait for.
void StepRunner::submit_empty_operation() {
  parts_.backend.wait_stream(pass_.stream, pass_.captured);
  result_.last = parts_.backend.submit({.device = context().device, .captured = pass_.captured});
}

Buffer StepRunner::result_of(ParameterId id) const {
  if (parts_.table.is_sparse(id)) return parts_.collectives.sparse->table(id).result().values;
  return as_buffer(parts_.store.result(id, pass_.abandoned ? LocalGradient() : window_.local(id), true));
}

void StepRunner::reduce_sparse_rows(Lock& lock) {
  SparseReduction& sparse = *parts_.collectives.sparse;
  StepAgreement* agreement = parts_.collectives.agreement.get();
  if (!contribution().counts()) sparse.clear();
  result_.last = without_lock(lock, [&] {
    return sparse.reduce(agreement != nullptr ? agreement->weights_on_host() : std::span<const double>(), step_);
  });
}

void StepRunner::submit_after_buckets() {
  auto& [norm, guard, used_map, agreement, sparse] = parts_.collectives;
  const std::size_t count = parts_.table.size();
  const auto own_part = [&](ParameterId id) {
    const Buffer result = result_of(id);
    return part_of(result, parts_.table.is_sparse(id) ? element_shard(result.count, context().size, context().rank)
                                                      : parts_.store.shards().in_charge(id, context().rank));
  };
  if (on_device_ && (result_.buckets.empty() || result_.buckets.back() == 0)) submit_empty_operation();
  if (norm) result_.last = norm->submit(count, own_part, step_, pass_.captured);
  if (used_map) result_.last = used_map->send(window_, step_);
  if (agreement) result_.last = agreement->send_outcome(pass_.abandoned, step_);
  result_.collectives = own_collectives() - pass_.own_collectives;
  result_.last =
      std::max(result_.last, parts_.rebuilder.broadcast_order(window_.order(), contribution().counts(), step_));
  if (!parts_.backend.capabilities().needs_step_token) return;
  // The kernel's table of what to zero is uploaded once only if it never changes. Buckets that have had tokens of their
  // own are left alone, since an optimiser may be reading them.
  const auto to_zero = [&](ParameterId id) {
    if (parts_.table.is_sparse(id)) return sparse->table(id).result_memory();
    return parts_.options.bucket_results ? Buffer() : result_of(id);
  };
  if (parts_.options.storage == Storage::staged || sparse || parts_.options.bucket_results)
    guard.set_results(count, to_zero);
  result_.last = guard.submit(step_, pass_.captured);
  if (!pass_.captured) last_token_ = result_.last;
}

std::optional<ReducedBucket> StepRunner::next_bucket(const StreamOptions& options) {
  failure_.refresh();
  Lock held = lock_or_throw();
  require_pass("next_bucket");
  if (!parts_.options.bucket_results) reject("next_bucket: it needs ReducerOptions::bucket_results");
  if (!result_.sync) reject("next_bucket: this pass only accumulates");
  const Stream stream = stream_or_current(options.stream, context().device);
  check_stream("next_bucket", stream);
  check_stream("next_bucket", pass_.stream);

  ReducedBucket bucket;
  or_fail(held, [&] {
    if (phase_ == Phase::in_backward) {
      end_backward(held);
      if (without_lock(held, [&] { return all_weights_are_zero(); })) pass_.buckets_taken = result_.buckets.size();
    }
    while (bucket.parameters.empty() && pass_.buckets_taken < result_.buckets.size()) {
      const std::size_t index = pass_.buckets_taken++;
      without_lock(held, [&] { parts_.backend.make_stream_wait(result_.buckets[index], stream); });
      for (const ParameterId id : queue_.plan().buckets[index].parameters) {
        if (parts_.table.is_sparse(id)) continue;
        bucket.parameters.push_back(id);
        bucket.gradients.push_back(parts_.store.result(id, window_.local(id), true));
      }
    }
  });
  if (bucket.parameters.empty()) return std::nullopt;
  partial_step_->arm();
  return bucket;
}

// This also fails the group if the step numbers differ, before a mean of different steps is handed out.
bool StepRunner::all_weights_are_zero() const {
  if (!parts_.collectives.agreement || result_.buckets.empty()) return false;
  parts_.backend.synchronize(result_.buckets[0]);
  return parts_.collectives.agreement->outcome_if(false).skipped;
}

std::uint64_t StepRunner::finish(const StreamOptions& options) {
  failure_.refresh();
  Lock held = lock_or_throw();
  require_pass("finish");
  end_pass(held, stream_or_current(options.stream, context().device));
  return pass_number_;
}

void StepRunner::end_pass(Lock& lock, Stream stream) {
  check_stream("finish", stream);
  check_stream("finish", pass_.stream);
  result_.sync ? end_step(lock, stream) : end_accumulation(stream);
}

void StepRunner::end_accumulation(Stream stream) {
  if (pass_.captured) {
    // A capture may end here, so the group's stream must be joined back to it.
    submit_empty_operation();
    parts_.backend.make_stream_wait(result_.last, stream);
  } else if (on_device_) {
    // The pass that reduces these gradients may run on another stream.
    parts_.backend.wait_stream(pass_.stream, false);
  }
  for (StepObserver* observer : parts_.observers) {
    observer->end_backward(pass_.stream, false);
    observer->end_pass(pass_.stream);
  }
  phase_ = Phase::between_passes;
}

void StepRunner::end_backward(Lock& lock) {
  for (StepObserver* observer : parts_.observers) observer->end_backward(pass_.stream, pass_.abandoned);
  note_interleaving();
  if (!parts_.options.find_unused_parameters && contribution().counts()) check_nothing_missing(lock);
  send_weight_once();
  for (ParameterId id = 0; id < parts_.table.size(); ++id) {
    if (!window_.complete(id)) add_to_bucket(lock, id);
  }
  launch_full_buckets();
  phase_ = Phase::after_backward;
}

void StepRunner::end_step(Lock& lock, Stream stream) {
  const ProfilerRange range({"finish", step_});
  or_fail(lock, [&] {
    if (phase_ == Phase::in_backward) end_backward(lock);
    if (parts_.collectives.sparse) reduce_sparse_rows(lock);
    if (const auto& used_map = parts_.collectives.used_map) without_lock(lock, [&] { used_map->await_free_map(); });
    submit_after_buckets();
    without_lock(lock, [&] { parts_.backend.make_stream_wait(result_.last, stream); });
    for (StepObserver* observer : parts_.observers) observer->end_pass(stream);
  });
  ++step_;
  ran_final_plan_ = pass_.has_final_plan;
  phase_ = Phase::between_windows;
  result_.outcome_pending = parts_.collectives.agreement != nullptr;
  // A host backend has already waited, so the step numbers are checked now, before a mean of different steps is used.
  if (parts_.backend.capabilities().reduces_host_memory) read_outcome(lock);
}

std::uint64_t StepRunner::abandon(const StreamOptions& options) {
  failure_.refresh();
  Lock held = lock_or_throw();
  require_agreement("abandon");
  if (parts_.options.bucket_results)
    reject("abandon: with bucket_results, other ranks may have applied a part of the step already");
  const Stream stream = stream_or_current(options.stream, context().device);
  if (!in_pass() || !result_.sync) {
    // The step must not overtake what an accumulating pass has put on its stream.
    if (in_pass()) end_pass(held, stream);
    read_outcome(held);
    start_pass(held, true, options.stream, {.weight = 0});
  }
  pass_.abandoned = true;
  end_step(held, stream);
  return pass_number_;
}

std::optional<std::uint64_t> StepRunner::join(const StreamOptions& options) {
  failure_.refresh();
  Lock held = lock_or_throw();
  require_agreement("join");
  if (phase_ != Phase::between_windows)
    reject("join: a window is open; end it with a synchronised pass, or `cancel` it");
  read_outcome(held);
  start_pass(held, true, options.stream, {.weight = 0, .out_of_data = true});
  send_weight_once();
  if (without_lock(held, [&] { return parts_.collectives.agreement->all_out_of_data(); })) {
    for (StepObserver* observer : parts_.observers) observer->cancel();
    phase_ = Phase::between_windows;
    return std::nullopt;
  }
  end_step(held, pass_.stream);
  return pass_number_;
}

void StepRunner::cancel() {
  Lock held = lock();
  if (in_pass() && result_.last != 0) {
    fail(parts_.collectives.agreement ? "cancelled it after a bucket was launched; `abandon` can do that"
                                      : "cancelled it after a bucket was launched");
    without_lock(held, [&] { parts_.backend.quiesce(Backend::Releasing::no); });
  }
  for (StepObserver* observer : parts_.observers) observer->cancel();
  ++pass_number_;
  phase_ = Phase::between_windows;
}

Progress StepRunner::progress() {
  // If another thread is waiting or launching, the rank is in a collective, which the flight recorder already reports.
  Lock held(mutex_, std::defer_lock);
  if (!poll_until(Clock::now() + std::chrono::milliseconds(20), [&] { return held.try_lock(); }) || waiting_) return {};

  if (phase_ == Phase::between_windows) return {step_, false, fmt::format("has not begun step {}", step_)};
  if (phase_ == Phase::between_passes || !result_.sync) return {step_, true, "is still accumulating gradients"};
  if (phase_ == Phase::after_backward) return {step_, true, "has not called `finish` after `next_bucket`"};
  const auto unmarked = [&](ParameterId id) {
    return !window_.complete(id) && parts_.table[id].hooks != kUnknownHooks;
  };
  for (const Bucket& bucket : queue_.plan().buckets) {
    const auto first = std::ranges::find_if(bucket.parameters, unmarked);
    if (first == bucket.parameters.end()) continue;
    const auto more = std::ranges::count_if(bucket.parameters, unmarked) - 1;
    return {step_, true,
            fmt::format("has not marked {:.500} ready{}", parts_.table.quoted(*first),
                        more > 0 ? fmt::format(" (and {} more)", more) : "")};
  }
  return {step_, true, "has not called `finish`"};
}

}  // namespace gradsync::detail
