#pragma once

#include <vector>

#include "reducer/step/step_agreement.hpp"

namespace gradsync::detail {

/// What a pass has submitted, and how it came out. Anybody can wait for its tickets, without the Reducer's mutex.
struct StepResult {
  /// False if the pass only accumulated.
  bool sync = false;
  /// For each bucket of the plan: the last operation of its reduction, or 0 if there was none. On a backend that
  /// `needs_step_token`, a bucket's result can be used only after `last`.
  std::vector<Ticket> buckets{};
  /// The pass's last operation, or 0.
  Ticket last = 0;
  std::uint64_t collectives = 0;
  StepAgreement::Outcome outcome{};
  /// Whether `outcome` holds only this rank's values, because the step agreement has not been read yet.
  bool outcome_pending = false;
};

}  // namespace gradsync::detail
