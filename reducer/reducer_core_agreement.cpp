// What `step_agreement` adds to the course of a pass.
#include <cmath>

#include "comm/base/reject.hpp"
#include "reducer/step/step_runner.hpp"

namespace gradsync::detail {

void ReducerCore::require_agreement(const char* call) const {
  if (!agreement_) reject("{}: it needs ReducerOptions::step_agreement", call);
}

void ReducerCore::check_options(const PassOptions& options) const {
  if (!options.step && options.weight == 1) return;
  require_agreement(options.step ? "begin with a step number" : "begin with a weight");
  if (!options.sync) reject("begin: give the step number and the weight to the window's synchronised pass");
  if (std::isnan(options.weight) || options.weight < 0 || options.weight > 0x1p64)
    reject("begin: the weight is {}, and not from 0 to 2^64", options.weight);
  if (const auto step = options.step.value_or(0); step < 0 || step > StepAgreement::kLargestStep) {
    reject("begin: the step number is {}, and not from 0 to 2^53 - 1", step);
  }
}

Contribution ReducerCore::contribution() const {
  return {agreement_ ? agreement_->weights() : nullptr, pass_.claim.weight, pass_.abandoned};
}

// Not until something else must leave, so that `cancel` stays a local matter for as long as it can.
void ReducerCore::open_agreement() {
  if (agreement_ && pass_.ticket == 0) pass_.ticket = agreement_->open(pass_.claim, step_);
}

const StepAgreement::Outcome& ReducerCore::outcome() {
  if (pass_.undecided) {
    await_last_token();
    StepAgreement::Outcome agreed = agreement_->outcome();
    if (!agreed.step) agreed.step = pass_.outcome.step;
    step_ = agreed.step.value_or(0) + 1;
    pass_.outcome = agreed;
    pass_.undecided = false;
  }
  return pass_.outcome;
}

void ReducerCore::abandon(const StreamOptions& options) {
  check_group(true);
  require_agreement("abandon");
  if (phase_ != Phase::in_pass || !pass_.sync) {
    // What an accumulating pass has put on its stream must not be overtaken.
    if (phase_ == Phase::in_pass) finish(options);
    outcome();
    start_pass(true, options.stream, {.weight = 0});
  }
  pass_.abandoned = true;
  end_step(stream_or_current(options.stream, context().device));
}

bool ReducerCore::join(const StreamOptions& options) {
  check_group(true);
  require_agreement("join");
  if (phase_ != Phase::between_windows)
    reject("join: a window is open; end it with a synchronised pass, or `cancel` it");
  outcome();
  start_pass(true, options.stream, {.weight = 0, .out_of_data = true});
  open_agreement();
  if (agreement_->all_out_of_data()) {
    if (recorder_) recorder_->cancel();
    phase_ = Phase::between_windows;
    return false;
  }
  end_step(pass_.stream);
  return true;
}

}  // namespace gradsync::detail
