#include "reducer/step/step_runner.hpp"

#include <algorithm>

#include "comm/base/profiler_range.hpp"
#include "comm/base/reject.hpp"
#include "reducer/buckets/bucketing.hpp"

namespace gradsync::detail {
namespace {

/// Everything that can be rejected comes before the first collective, so that a rejection leaves the group as it was.
ReducerOptions checked(ReducerOptions options, const ParameterTable& table, const Backend& parent) {
  const Context& context = parent.context();
  parent.forbid_capture("Reducer", current_stream(context.device));
  if (options.storage > Storage::staged) reject("Reducer: {} is not a Storage", static_cast<int>(options.storage));
  if (options.op != ReduceOp::mean && options.op != ReduceOp::sum) reject("Reducer: `op` must be mean or sum");
  if (options.send_unused_contents && options.storage == Storage::staged) {
    reject("Reducer: with Storage::staged an unused gradient has no contents, so send_unused_contents cannot be set");
  }
  if (const DType wire = options.wire_dtype.value_or(DType::f32); wire == DType::f64 || !is_floating(wire)) {
    reject("Reducer: wire_dtype is {}, and not bf16, f16 or f32", name_of(wire));
  }
  settle_plan(options, table);
  GradientStore::check(table, options.storage, context.device);
  options.trace_folder = TraceRecorder::prepare_folder(options.trace_folder);
  if (context.size == 1) {
    options.overlap = options.sharded = false;
    options.wire_dtype.reset();
  }
  return options;
}

}  // namespace

ReducerCore::ReducerCore(Backend& parent, std::vector<Parameter> parameters, ReducerOptions options)
    : table_(std::move(parameters)),
      options_(checked(std::move(options), table_, parent)),
      backend_(parent.duplicate()),
      same_model_(*backend_, table_, options_),
      gradients_(*backend_, table_, options_),
      planner_(*backend_, table_, options_),
      norm_(options_.compute_norm ? std::make_optional<NormReduction>(*backend_, options_.deterministic)
                                  : std::nullopt),
      guard_(*backend_, gradients_, norm_ ? norm_->buffer() : Allocation()),
      window_(table_),
      queue_({}, 0) {
  if (options_.record_timings) stopwatch_ = Stopwatch::on(context().device);
  if (!options_.trace_folder.empty())
    recorder_ = std::make_unique<TraceRecorder>(context(), table_, options_, same_model_.met_at_us());
  if (options_.find_unused_parameters && context().size > 1) used_map_.emplace(*backend_, table_.size());
  if (options_.step_agreement) agreement_ = std::make_unique<StepAgreement>(*backend_, options_.deterministic);
  adopt(planner_.first_plan());
  prepare({"making a Reducer"});
  context().recorder->report_progress(context().comm_id, [this] { return progress(); });
}

ReducerCore::~ReducerCore() {
  context().recorder->report_progress(context().comm_id, {});
  if (phase_ == Phase::in_pass && pass_.ticket != 0) fail("destroyed its Reducer after a bucket had left");
  backend_->quiesce();
  backend_->check_graphs_gone();
}

// Nothing is thrown until the backend has let go of the gradients, which the caller is then free to release.
[[gnu::hot]] void ReducerCore::check_group(bool ask_others) const {
  if (ask_others) failure_.refresh();
  if (!failure_.happened()) return;
  backend_->quiesce();
  failure_.check();
}

void ReducerCore::fail(std::string_view cause) const {
  failure_.record({fmt::format("step {} failed: rank {} {}", step_, context().rank, cause), {context().rank}});
}

[[gnu::hot]] void ReducerCore::require_pass(const char* call) const {
  if (phase_ != Phase::in_pass) reject("{}: no pass is running; call `begin` first", call);
}

void ReducerCore::adopt(Plan plan) {
  queue_ = BucketQueue(std::move(plan), table_.size());
  buckets_.clear();
  for (const Bucket& bucket : queue_.plan().buckets) {
    buckets_.emplace_back(*backend_, gradients_, options_, bucket, buckets_.size());
  }
  context().log.info("{} parameters in {} buckets", table_.size(), buckets_.size());
  prepared_ = false;
}

// Not part of `adopt`, because this is collective and any one rank may ask for the plan.
void ReducerCore::prepare(Label label) {
  std::vector<const Operation*> operations;
  operations.reserve(buckets_.size() + 1);
  for (BucketAllreduce& bucket : buckets_) operations.push_back(&bucket.sample(window_, contribution().weights));
  operations.push_back(&guard_.operation());
  backend_->prepare(operations, label);
  prepared_ = true;
}

// A parameter that one rank does not use, or a step that it abandons, delays that rank's buckets until `finish`. Other
// collectives in the same order would then overtake them on that rank alone. So such a Reducer overlaps only once a
// step has shown that there are none.
bool ReducerCore::overlap_is_at_risk() const {
  return (options_.find_unused_parameters || options_.step_agreement) && backend_->shares_order();
}

void ReducerCore::note_interleaving() {
  if (backend_->others_collectives() != pass_.others_collectives) {
    if (interleaved_ != true && overlap_is_at_risk()) {
      context().log.info("step {} had other collectives among its buckets, so later steps do not overlap", step_);
    }
    interleaved_ = true;
  } else if (!interleaved_ && contribution().counts()) {
    interleaved_ = false;
  }
}

// What a step's small collectives have brought to the host may be garbage until its token has been checked.
void ReducerCore::await_last_token() {
  if (last_token_ != 0) backend_->synchronize(last_token_);
}

const Plan& ReducerCore::plan() {
  if (planner_.awaits_order()) await_last_token();
  if (auto plan = planner_.take_new_plan()) adopt(std::move(*plan));
  return queue_.plan();
}

void ReducerCore::zero_gradients(const StreamOptions& options) {
  check_group(false);
  if (options_.storage == Storage::staged)
    reject("zero_gradients: with Storage::staged the caller holds the gradients");
  if (phase_ == Phase::in_pass && (window_.any_fired_in_pass() || pass_.ticket != 0)) {
    reject("zero_gradients: this pass has begun to mark gradients; call `finish` or `cancel` first");
  }
  gradients_.zero(*backend_, stream_or_current(options.stream, context().device));
}

void ReducerCore::begin(const PassOptions& options) {
  check_group(true);
  if (phase_ == Phase::in_pass) reject("begin: a pass is running already; call `finish` or `cancel` first");
  check_options(options);
  outcome();
  start_pass(options.sync, options.stream, {options.step.value_or(step_), options.weight});
}

void ReducerCore::start_pass(bool sync, std::optional<Stream> named, const StepAgreement::Claim& claim) {
  const Stream stream = stream_or_current(named, context().device);
  const bool captured = on_device_ && check_capture(sync, stream);
  if (sync) plan();
  step_ = claim.step.value_or(step_);
  if (sync && !prepared_) prepare({.what = "connecting for the new plan", .step = step_});
  phase_ == Phase::between_windows ? window_.reset() : window_.begin_pass();
  queue_.reset();
  stamps_.assign(sync && options_.record_timings ? buckets_.size() : 0, {});
  pass_ = {.sync = sync,
           .stream = stream,
           .captured = captured,
           .steady = planner_.is_final(),
           .overlap = options_.overlap && !(overlap_is_at_risk() && interleaved_.value_or(true)),
           .began = Clock::now(),
           .collectives = backend_->collectives(),
           .others_collectives = backend_->others_collectives(),
           .claim = claim,
           .outcome = {step_, sync ? static_cast<double>(context().size) : 0}};
  ++pass_number_;
  phase_ = Phase::in_pass;
  if (recorder_) captured ? recorder_->cancel() : recorder_->begin(stream, sync, claim.weight);
  if (!stopwatch_) return;
  stopwatch_->reset();
  context().or_fail([&] { stopwatch_->lap(stream); });
}

[[gnu::cold]] void ReducerCore::fail_firing(ParameterId id, Window::Firing firing) const {
  if (firing == Window::Firing::one_too_many) {
    fail(
        fmt::format("marked {} ready {} times in one pass, but its `hooks` is {}. For a tied weight or a recomputed "
                    "layer, declare how often its hook fires",
                    table_.quoted(id), std::int64_t{table_[id].hooks} + 1, table_[id].hooks));
  } else {
    fail(fmt::format("marked {} ready after marking it unused", table_.quoted(id)));
  }
  check_group(false);
}

// A layer's work has emptied the caches by the time its hook fires, so a hook costs what it touches. The functions
// marked hot are laid out together.
[[gnu::hot]] void ReducerCore::mark_ready(ParameterId id, const HookOptions& options) {
  check_group(false);
  table_.check_id("mark_ready", id);
  require_pass("mark_ready");
  if (options.gradient.has_value() != (options_.storage == Storage::staged)) {
    reject("mark_ready: {} was given {} `gradient`, but Storage::staged, and only it, takes one with every hook",
           table_.quoted(id), options.gradient ? "a" : "no");
  }
  if (options.gradient) GradientStore::check("mark_ready", table_, id, *options.gradient, context().device);
  // The stream of the pass is followed once for each launch. Any other has to be caught now, while it is known.
  const Stream stream = options.stream.value_or(pass_.stream);
  const bool other_stream = on_device_ && (stream != pass_.stream || is_per_thread(stream));
  if (other_stream) require_same_capture("mark_ready", stream);

  const Window::Firing firing = window_.fire(id, options.gradient ? options.gradient->data : nullptr);
  if (firing == Window::Firing::one_too_many || firing == Window::Firing::declared_unused) fail_firing(id, firing);
  if (other_stream) backend_->wait_stream(stream, pass_.captured);
  if (recorder_) recorder_->hook(id, stream);
  if (firing == Window::Firing::last) settle(id);
}

void ReducerCore::mark_unused(ParameterId id) {
  check_group(false);
  table_.check_id("mark_unused", id);
  require_pass("mark_unused");
  if (!options_.find_unused_parameters) reject("mark_unused: it needs find_unused_parameters");
  if (window_.fired_in_pass(id)) reject("mark_unused: {} has been marked ready in this pass", table_.quoted(id));
  if (window_.declare_unused(id)) settle(id);
}

[[gnu::hot]] void ReducerCore::settle(ParameterId id) {
  if (!pass_.sync) return;
  const auto full = queue_.fill(id);
  if (!full) return;
  if (!stamps_.empty()) stamps_[*full].ready = Clock::now();
  if (pass_.overlap) launch_full_buckets();
}

void ReducerCore::launch_full_buckets() {
  try {
    while (const auto index = queue_.take()) {
      require_same_capture("launching a bucket", pass_.stream);
      open_agreement();
      if (on_device_) backend_->wait_stream(pass_.stream, pass_.captured);
      if (!stamps_.empty()) stamps_[*index].launched = Clock::now();
      const Ticket ticket = buckets_[*index].launch(window_, contribution(), step_, pass_.captured);
      pass_.ticket = std::max(pass_.ticket, ticket);
      pass_.last_bucket_submitted = ticket != 0;
      context().log.debug("step {}: bucket {} has left", step_, *index);
    }
  } catch (...) {
    failure_.record_current_exception(context().rank);
    check_group(false);
  }
}

void ReducerCore::check_nothing_missing() const {
  std::size_t missing = 0;
  ParameterId first = 0;
  for (ParameterId id = 0; id < table_.size(); ++id) {
    if (!window_.used(id) && missing++ == 0) first = id;
  }
  if (missing == 0) return;
  fail(fmt::format("has no gradient for {}{}. If a step may leave parameters out, set find_unused_parameters",
                   table_.quoted(first), missing > 1 ? fmt::format(" (and {} more)", missing - 1) : ""));
  check_group(false);
}

void ReducerCore::reduce_the_rest() {
  if (!options_.find_unused_parameters && contribution().counts()) check_nothing_missing();
  open_agreement();
  for (ParameterId id = 0; id < table_.size(); ++id) {
    if (!window_.settled(id)) settle(id);
  }
  launch_full_buckets();
  if (on_device_ && !pass_.last_bucket_submitted) submit_empty_operation();
  const auto result_of = [&](ParameterId id) { return as_buffer(pass_.abandoned ? gradients_.home(id) : result(id)); };
  if (norm_) pass_.ticket = norm_->submit(table_.size(), result_of, step_, pass_.captured);
  if (options_.storage == Storage::staged && backend_->shares_order()) guard_.protect(table_.size(), result_of);
  if (used_map_) pass_.ticket = used_map_->send(window_, step_);
  if (agreement_) pass_.ticket = agreement_->close(pass_.abandoned, step_);
  for (std::size_t index = 0; index < stamps_.size(); ++index) {
    stamps_[index].timing = buckets_[index].timing();
    stamps_[index].sizes = buckets_[index].sizes();
  }
}

void ReducerCore::finish(const StreamOptions& options) {
  check_group(true);
  require_pass("finish");
  const Stream stream = stream_or_current(options.stream, context().device);
  require_same_capture("finish", stream);
  require_same_capture("finish", pass_.stream);
  pass_.sync ? end_step(stream) : end_accumulation(stream);
}

// Where a pass has sent nothing, this is what the stream of `finish` waits for, and so for the pass's own streams.
void ReducerCore::submit_empty_operation() {
  backend_->wait_stream(pass_.stream, pass_.captured);
  pass_.ticket = backend_->submit({.device = context().device, .captured = pass_.captured});
}

void ReducerCore::end_accumulation(Stream stream) {
  if (pass_.captured) {
    // A capture may end here, and must not leave the group's stream hanging in it.
    submit_empty_operation();
    backend_->order(pass_.ticket, stream);
  } else if (on_device_) {
    // The pass that reduces these gradients may run on another stream.
    backend_->wait_stream(pass_.stream, false);
  }
  if (stopwatch_) context().or_fail([&] { stopwatch_->lap(pass_.stream); });
  if (recorder_) {
    recorder_->end_backward(pass_.stream, false);
    recorder_->end_pass(pass_.stream);
  }
  pass_.collectives = 0;
  phase_ = Phase::between_passes;
}

void ReducerCore::end_step(Stream stream) {
  const ProfilerRange range({"finish", step_});
  try {
    if (stopwatch_) stopwatch_->lap(pass_.stream);
    if (recorder_) recorder_->end_backward(pass_.stream, pass_.abandoned);
    note_interleaving();
    reduce_the_rest();
    pass_.collectives = backend_->collectives() - pass_.collectives;
    pass_.ticket = std::max(pass_.ticket, planner_.share(window_.order(), contribution().counts(), step_));
    if (backend_->shares_order()) {
      pass_.ticket = guard_.submit(step_, pass_.captured);
      if (!pass_.captured) last_token_ = pass_.ticket;
    }
    backend_->order(pass_.ticket, stream);
    if (stopwatch_) stopwatch_->lap(stream);
    if (recorder_) recorder_->end_pass(stream);
  } catch (...) {
    failure_.record_current_exception(context().rank);
    check_group(false);
  }
  ++step_;
  warmed_up_ = pass_.steady;
  phase_ = Phase::between_windows;
  pass_.undecided = agreement_ != nullptr;
  // Where the host has waited anyway, nobody is handed the mean of different steps.
  if (backend_->reduces_host_memory()) outcome();
}

void ReducerCore::cancel() {
  if (phase_ == Phase::in_pass && pass_.ticket != 0) {
    fail(agreement_ ? "cancelled it after a bucket had left; `abandon` can do that"
                    : "cancelled it after a bucket had left");
    backend_->quiesce();
  }
  if (recorder_) recorder_->cancel();
  ++pass_number_;
  phase_ = Phase::between_windows;
}

}  // namespace gradsync::detail
