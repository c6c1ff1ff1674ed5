#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include <gradsync/reducer.hpp>

#include "comm/base/reject.hpp"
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
  static void check(const PassOptions& options) {
    if (!options.sync) reject("begin: give the step number and the weight to the window's synchronised pass");
    if (std::isnan(options.weight) || options.weight < 0 || options.weight > 0x1p64)
      reject("begin: the weight is {}, and not from 0 to 2^64", options.weight);
    if (const auto step = options.step.value_or(0); step < 0 || step >= std::int64_t{1} << 53) {
      reject("begin: the step number is {}, and not from 0 to 2^53 - 1", step);
    }
  }

  /// Collective.
  StepAgreement(Backend& backend, bool deterministic)
      : backend_(backend),
        ranks_(static_cast<std::size_t>(backend.context().size)),
        deterministic_(deterministic),
        weights_(backend, (2 * ranks_) + 2, DType::f64, Memory::mapped),
        abandoned_(backend, 1, DType::u8) {}

  /// In these two, `step` only labels the operation in error messages.
  Ticket send_weight(const RankInput& input, std::int64_t step) {
    const auto self = static_cast<std::size_t>(backend_.context().rank);
    const auto values = weights_.values<double>();
    std::ranges::fill(values, 0);
    values[self] = values[ranks_] = input.weight;
    values[ranks_ + 1] = input.out_of_data ? 0 : 1;
    values[ranks_ + 2 + self] = static_cast<double>(input.step.value_or(-1) + 1);
    return weights_.reduce({.what = "the exchange of weights", .step = step}, {.deterministic = deterministic_});
  }

  Ticket send_outcome(bool abandoned, std::int64_t step) {
    abandoned_.values<std::uint8_t>()[0] = abandoned ? 1 : 0;
    return abandoned_.reduce({.what = "the exchange of outcomes", .step = step});
  }

  /// Returns the address to put in `op::Reduction::weights`.
  [[nodiscard]] const double* weights() const { return static_cast<const double*>(weights_.result()); }

  /// Waits for `send_weight`, and returns whether every rank has called `join`.
  bool all_out_of_data() { return weights_.values<double>()[ranks_ + 1] == 0; }

  /// Waits for `send_weight`, and returns each rank's weight followed by their total.
  std::span<const double> weights_on_host() { return weights_.values<double>().first(ranks_ + 1); }

  /// Waits for `send_outcome`. Fails the group if the step numbers differ.
  Outcome outcome() { return outcome_if(abandoned_.values<std::uint8_t>()[0] != 0); }
  /// Like `outcome`, but waits only for `send_weight`, so the caller must know whether a rank has abandoned the step.
  Outcome outcome_if(bool abandoned) {
    const auto values = weights_.values<double>();
    const auto steps = values.last(ranks_);
    const double largest = std::ranges::max(steps);
    if (std::ranges::any_of(steps, [&](double step) { return step != 0 && step != largest; })) {
      backend_.context().failure->raise(report_different_steps(steps));
    }
    return {largest == 0 ? std::nullopt : std::optional(static_cast<std::int64_t>(largest) - 1), values[ranks_],
            abandoned || values[ranks_] == 0};
  }

 private:
  /// `steps` has each rank's step number plus 1, or 0 if the rank gave none.
  static Report report_different_steps(std::span<const double> steps) {
    std::vector<std::optional<std::uint64_t>> numbers(steps.size());
    for (std::size_t rank = 0; rank < steps.size(); ++rank) {
      if (steps[rank] != 0) numbers[rank] = static_cast<std::uint64_t>(steps[rank]) - 1;
    }
    const RankGroups groups = group_by_value(numbers);
    const auto step_of = [&](std::size_t group) {
      return numbers[static_cast<std::size_t>(groups[group][0])].value_or(0);
    };
    return {fmt::format("the ranks' step numbers differ: {} brought step {}, but {} brought step {}",
                        name_ranks(groups[0]), step_of(0), name_ranks(groups[1]), step_of(1)),
            outvoted(groups)};
  }

  Backend& backend_;
  std::size_t ranks_;
  bool deterministic_;
  /// The summed array holds each rank's weight, their total, how many ranks have data, and each step number plus 1.
  HostExchange weights_;
  HostExchange abandoned_;
};

}  // namespace gradsync::detail
