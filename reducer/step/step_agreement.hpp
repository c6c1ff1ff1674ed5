#pragma once

#include <cstdint>
#include <optional>

#include <gradsync/reducer.hpp>

#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

/// The two small collectives of `ReducerOptions::step_agreement`. The *opening* goes ahead of a step's first bucket
/// with each rank's claim, and the *closing* follows its last with whether any rank gave up. The host reads neither
/// until it is asked for the outcome, so they need not hold it up.
class StepAgreement {
 public:
  struct RankInput {
    /// Without one, the rank takes the others'.
    std::optional<std::int64_t> step{};
    double weight = 1;
    bool out_of_data = false;
  };

  struct Outcome {
    /// Nothing if no rank had one.
    std::optional<std::int64_t> step{};
    double total_weight = 0;
    bool skipped = false;
  };

  /// Rejects a step number or a weight that is out of range.
  static void check(const PassOptions& options);

  /// Collective.
  StepAgreement(Backend& backend, bool deterministic);

  /// `step` is for messages.
  Ticket send_weight(const RankInput& input, std::int64_t step);
  Ticket send_outcome(bool abandoned, std::int64_t step);
  /// For `op::Reduction::weights`.
  [[nodiscard]] const double* weights() const { return static_cast<const double*>(weights_.result()); }

  /// Waits for the opening.
  bool all_out_of_data();
  /// Waits for the closing. Fails the group if the step numbers differ.
  Outcome outcome();

 private:
  Backend& backend_;
  std::size_t ranks_;
  bool deterministic_;
  /// Summed: each rank's weight, their total, how many ranks have data, and each rank's step number plus 1.
  HostExchange weights_;
  HostExchange abandoned_;
};

}  // namespace gradsync::detail
