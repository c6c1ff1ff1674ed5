#include "reducer/reducer_core.hpp"

#include <algorithm>

#include "comm/refuse.hpp"
#include "reducer/plan.hpp"

namespace gradsync::detail {
namespace {

/// Everything that can be refused comes before the first collective, so that a refusal leaves the group as it was.
ReducerOptions checked(ReducerOptions options, const Model& model, const Context& context) {
  if (options.storage > Storage::staged) refuse("Reducer: {} is not a Storage", static_cast<int>(options.storage));
  if (options.op != ReduceOp::mean && options.op != ReduceOp::sum) refuse("Reducer: `op` must be mean or sum");
  if (options.send_unused_contents && options.storage == Storage::staged) {
    refuse("Reducer: with Storage::staged an unused gradient has no contents, so send_unused_contents cannot be set");
  }
  if (options.plan) check_plan(*options.plan, model);
  Gradients::check(model, options.storage, context.device);
  // On one rank there is nothing to overlap with.
  options.overlap = options.overlap && context.size > 1;
  return options;
}

}  // namespace

ReducerCore::ReducerCore(Backend& parent, std::vector<Parameter> parameters, ReducerOptions options)
    : model_(std::move(parameters)),
      options_(checked(std::move(options), model_, parent.context())),
      backend_(parent.duplicate()),
      same_model_(*backend_, model_, options_),
      gradients_(*backend_, model_, options_.storage),
      planner_(*backend_, model_, options_),
      window_(model_),
      queue_({}, 0) {
  backend_->prepare(BucketAllreduce::arithmetic(options_));
  if (options_.find_unused_parameters && context().size > 1) used_map_.emplace(*backend_, model_.size());
  if (options_.step_agreement) agreement_ = std::make_unique<StepAgreement>(*backend_, options_.deterministic);
  adopt(planner_.first_plan());
  context().recorder->report_progress(context().lane, [this] { return progress(); });
}

ReducerCore::~ReducerCore() {
  context().recorder->report_progress(context().lane, {});
  if (phase_ == Phase::in_pass && pass_.ticket != 0) fail("destroyed its Reducer after a bucket had left");
  backend_->quiesce();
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
  if (phase_ != Phase::in_pass) refuse("{}: no pass is running; call `begin` first", call);
}

void ReducerCore::adopt(Plan plan) {
  queue_ = BucketQueue(std::move(plan), model_.size());
  buckets_.clear();
  for (const Bucket& bucket : queue_.plan().buckets) {
    buckets_.emplace_back(*backend_, gradients_, options_, bucket, buckets_.size());
  }
  context().log.info("{} parameters in {} buckets", model_.size(), buckets_.size());
}

const Plan& ReducerCore::plan() {
  if (auto plan = planner_.take_new_plan()) adopt(std::move(*plan));
  return queue_.plan();
}

Gradient ReducerCore::gradient(ParameterId id) const {
  model_.check_id("gradient", id);
  if (options_.storage == Storage::staged) {
    refuse("gradient: with Storage::staged the caller holds the gradients; `Step::gradient` says where a result is");
  }
  return gradients_.home(id);
}

void ReducerCore::zero_gradients(const StreamOptions& options) {
  check_group(false);
  if (options_.storage == Storage::staged)
    refuse("zero_gradients: with Storage::staged the caller holds the gradients");
  if (phase_ == Phase::in_pass && (window_.any_fired_in_pass() || pass_.ticket != 0)) {
    refuse("zero_gradients: this pass has begun to mark gradients; call `finish` or `cancel` first");
  }
  gradients_.zero(*backend_, stream_or_current(options.stream, context().device));
}

void ReducerCore::begin(const PassOptions& options) {
  check_group(true);
  if (phase_ == Phase::in_pass) refuse("begin: a pass is running already; call `finish` or `cancel` first");
  check_options(options);
  outcome();
  start_pass(options.sync, options.stream, {options.step.value_or(step_), options.weight});
}

void ReducerCore::start_pass(bool sync, std::optional<Stream> stream, const StepAgreement::Claim& claim) {
  if (sync) plan();
  step_ = claim.step.value_or(step_);
  phase_ == Phase::between_windows ? window_.reset() : window_.begin_pass();
  queue_.reset();
  stamps_.assign(sync && options_.record_timings ? buckets_.size() : 0, {});
  pass_ = {.sync = sync,
           .stream = stream_or_current(stream, context().device),
           .began = Clock::now(),
           .collectives = backend_->collectives(),
           .claim = claim,
           .outcome = {step_, sync ? static_cast<double>(context().size) : 0}};
  ++pass_number_;
  phase_ = Phase::in_pass;
}

[[gnu::cold]] void ReducerCore::fail_firing(ParameterId id, Window::Firing firing) const {
  if (firing == Window::Firing::one_too_many) {
    fail(
        fmt::format("marked {} ready {} times in one pass, but its `hooks` is {}. For a tied weight or a recomputed "
                    "layer, declare how often its hook fires",
                    model_.quoted(id), std::int64_t{model_[id].hooks} + 1, model_[id].hooks));
  } else {
    fail(fmt::format("marked {} ready after marking it unused", model_.quoted(id)));
  }
  check_group(false);
}

// A layer's work has emptied the caches by the time its hook fires, so a hook costs what it touches. The functions
// marked hot are laid out together.
[[gnu::hot]] void ReducerCore::mark_ready(ParameterId id, const HookOptions& options) {
  check_group(false);
  model_.check_id("mark_ready", id);
  require_pass("mark_ready");
  if (options.gradient.has_value() != (options_.storage == Storage::staged)) {
    refuse("mark_ready: {} was given {} `gradient`, but Storage::staged, and only it, takes one with every hook",
           model_.quoted(id), options.gradient ? "a" : "no");
  }
  if (options.gradient) Gradients::check("mark_ready", model_, id, *options.gradient, context().device);

  const Window::Firing firing = window_.fire(id, options.gradient ? options.gradient->data : nullptr);
  if (firing == Window::Firing::one_too_many || firing == Window::Firing::declared_unused) fail_firing(id, firing);

  // The stream of the pass is followed once for each launch. Any other has to be caught now, while it is known.
  const Stream stream = options.stream.value_or(pass_.stream);
  if (on_device_ && (stream != pass_.stream || is_per_thread(stream))) {
    backend_->follow(stream);
  }
  if (firing == Window::Firing::last) settle(id);
}

void ReducerCore::mark_unused(ParameterId id) {
  check_group(false);
  model_.check_id("mark_unused", id);
  require_pass("mark_unused");
  if (!options_.find_unused_parameters) refuse("mark_unused: it needs find_unused_parameters");
  if (window_.fired_in_pass(id)) refuse("mark_unused: {} has been marked ready in this pass", model_.quoted(id));
  if (window_.declare_unused(id)) settle(id);
}

[[gnu::hot]] void ReducerCore::settle(ParameterId id) {
  if (!pass_.sync) return;
  const auto full = queue_.fill(id);
  if (!full) return;
  if (!stamps_.empty()) stamps_[*full].ready = Clock::now();
  if (options_.overlap) launch_full_buckets();
}

void ReducerCore::launch_full_buckets() {
  try {
    while (const auto index = queue_.take()) {
      open_agreement();
      if (on_device_) backend_->follow(pass_.stream);
      if (!stamps_.empty()) stamps_[*index].launched = Clock::now();
      pass_.ticket = std::max(pass_.ticket, buckets_[*index].launch(window_, contribution(), step_));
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
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (!window_.used(id) && missing++ == 0) first = id;
  }
  if (missing == 0) return;
  fail(fmt::format("has no gradient for {}{}. If a step may leave parameters out, set find_unused_parameters",
                   model_.quoted(first), missing > 1 ? fmt::format(" (and {} more)", missing - 1) : ""));
  check_group(false);
}

void ReducerCore::reduce_the_rest() {
  if (!options_.find_unused_parameters && contribution().counts()) check_nothing_missing();
  open_agreement();
  for (ParameterId id = 0; id < model_.size(); ++id) {
    if (!window_.settled(id)) settle(id);
  }
  launch_full_buckets();
  if (used_map_) pass_.ticket = used_map_->send(window_, step_);
  if (agreement_) pass_.ticket = agreement_->close(pass_.abandoned, step_);
  for (std::size_t index = 0; index < stamps_.size(); ++index) {
    stamps_[index].timing = buckets_[index].timing();
    for (const ParameterId id : queue_.plan().buckets[index].parameters)
      stamps_[index].size_bytes += model_.size_bytes(id);
  }
}

void ReducerCore::finish(const StreamOptions& options) {
  check_group(true);
  require_pass("finish");
  const Stream stream = stream_or_current(options.stream, context().device);
  if (!pass_.sync) {
    // The pass that reduces these gradients may run on another stream.
    if (on_device_) backend_->follow(pass_.stream);
    pass_.collectives = 0;
    phase_ = Phase::between_passes;
    return;
  }
  end_step(stream);
}

void ReducerCore::end_step(Stream stream) {
  try {
    reduce_the_rest();
    pass_.collectives = backend_->collectives() - pass_.collectives;
    pass_.ticket = std::max(pass_.ticket, planner_.share(window_.order(), contribution().counts(), step_));
    // On one rank nothing may have been submitted, and the results still have to reach the stream.
    if (on_device_ && pass_.ticket == 0) pass_.ticket = backend_->submit({.device = context().device});
    backend_->order(pass_.ticket, stream);
  } catch (...) {
    failure_.record_current_exception(context().rank);
    check_group(false);
  }
  ++step_;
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
  ++pass_number_;
  phase_ = Phase::between_windows;
}

bool ReducerCore::reduced() { return pass_.sync && !outcome().skipped; }
std::int64_t ReducerCore::number() { return outcome().step.value_or(0); }
double ReducerCore::total_weight() { return outcome().total_weight; }

bool ReducerCore::used(ParameterId id) {
  model_.check_id("Step::used", id);
  if (!pass_.sync) return window_.used(id);
  if (outcome().skipped) return false;
  return window_.used(id) || !options_.find_unused_parameters || (used_map_ && used_map_->used_anywhere(id));
}

Gradient ReducerCore::result(ParameterId id) const {
  model_.check_id("Step::gradient", id);
  Gradient gradient = gradients_.home(id);
  if (window_.given(id) != nullptr && (options_.copy_back || !pass_.sync)) gradient.data = window_.given(id);
  return gradient;
}

void ReducerCore::synchronize() {
  backend_->synchronize(pass_.ticket);
  outcome();
}

std::vector<BucketTiming> ReducerCore::timings() {
  if (!options_.record_timings) refuse("Step::timings: it needs ReducerOptions::record_timings");
  synchronize();
  const auto since_begin = [&](Clock::time_point when) {
    return std::chrono::duration<double, std::micro>(when - pass_.began).count();
  };
  std::vector<BucketTiming> timings;
  timings.reserve(stamps_.size());
  for (const Stamps& stamps : stamps_) {
    timings.push_back({stamps.size_bytes, since_begin(stamps.ready), since_begin(stamps.launched),
                       since_begin(stamps.timing->started), since_begin(stamps.timing->done)});
  }
  return timings;
}

}  // namespace gradsync::detail
