#pragma once

#include <cstdint>
#include <optional>

#include <gradsync/reducer.hpp>

#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

/// The two small allreduces of `ReducerOptions::step_agreement`. One goes before a step's first bucket with each rank's
/// weight and step number, and one after its last with whether any rank abandoned the step. The host waits for neither
/// until the outcome is asked for.
class StepAgreement {
 public:
  struct RankInput {
    /// A rank that gives no step number adopts that of the others.
    std::optional<std::int64_t> step{};
    double weight = 1;
    bool out_of_data = false;
  };

  struct Outcome {
    /// This is empty if no rank gave a step number.
    std::optional<std::int64_t> step{};
    double total_weight = 0;
    bool skipped = false;
  };

  /// Rejects a step number or a weight that is out of range.
  static void check(const PassOptions& options);

  /// Collective.
  StepAgreement(Backend& backend, bool deterministic);

  /// In these two, `step` only labels the operation in error messages.
  Ticket send_weight(const RankInput& input, std::int64_t step);
  Ticket send_outcome(bool abandoned, std::int64_t step);
  /// Returns the address to put in `op::Reduction::weights`.
  [[nodiscard]] const double* weights() const { return static_cast<const double*>(weights_.result()); }

  /// Waits for `send_weight`, and returns whether every rank has called `join`.
  bool all_out_of_data();
  /// Waits for `send_outcome`. Fails the group if the step numbers differ.
  Outcome outcome();

 private:
  Backend& backend_;
  std::size_t ranks_;
  bool deterministic_;
  /// The summed array holds each rank's weight, their total, how many ranks have data, and each step number plus 1.
  HostExchange weights_;
  HostExchange abandoned_;
};

}  // namespace gradsync::detail
