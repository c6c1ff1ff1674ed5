#pragma once

#include <cstdint>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"
#include "tools/cli/replay/options.hpp"
#include "tools/cli/replay/schedule.hpp"

namespace gradsync::cli {

/// Checks a rank's results against the serial reference. It derives all ranks' inputs from the trace, and does not
/// communicate.
class Checker {
 public:
  struct Outcome {
    std::uint64_t checked = 0;
    std::uint64_t wrong = 0;
    /// A hash of the result, to check that all ranks hold the same bits. It leaves out shards, and what was checked
    /// exactly anyway.
    std::uint64_t checksum = 0;
  };

  Checker(const Trace& trace, const Schedule& schedule, const Memory& memory, const ReplayOptions& options, int rank,
          bool exact);

  /// Returns the type in which the parameter's gradient travels, if that is narrower than its own.
  [[nodiscard]] std::optional<DType> narrower_wire(ParameterId id) const;

  /// Checks the result of the `reduction`-th synchronised step. Prints the first wrong element to standard error.
  Outcome check(const Reducer& reducer, const Step& step, std::size_t reduction);

 private:
  /// Collects every rank's addends and weight. Returns false if the ranks should agree to skip the step.
  bool collect(std::size_t reduction);
  void check_dense(const Reducer& reducer, const Step& step, ParameterId id, Outcome& outcome);
  void check_sparse(const Step& step, ParameterId id, Outcome& outcome);
  void tally(const Mismatches& mismatches, ParameterId id, Outcome& outcome);
  void report_once(const std::string& fault);

  const Trace& trace_;
  const Schedule& schedule_;
  const Memory& memory_;
  const ReplayOptions& options_;
  int rank_;
  bool exact_;
  bool reported_ = false;
  std::uint64_t step_number_ = 0;
  std::vector<Addends> by_rank_;
  /// Each rank's addends for the parameter that is being checked.
  std::vector<std::span<const Addend>> addends_;
  /// Each rank's weight. Empty without `step_agreement`.
  std::vector<double> weights_;
};

}  // namespace gradsync::cli
