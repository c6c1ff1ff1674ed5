#pragma once

#include <cstdint>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"
#include "tools/cli/replay/schedule.hpp"

namespace gradsync::cli {

/// Checks a rank's results against the serial reference. It derives all ranks' inputs from the trace, and does not
/// communicate.
class Checker {
 public:
  struct Outcome {
    std::uint64_t wrong = 0;
    /// A hash of the result, to check that all ranks hold the same bits. It is 0 if the check was exact anyway.
    std::uint64_t checksum = 0;
  };

  Checker(const Trace& trace, const Schedule& schedule, const Memory& memory, int rank, bool exact);

  /// Checks the result of the `reduction`-th synchronised step. Prints the first wrong element to standard error.
  Outcome check(const Step& step, std::size_t reduction);

 private:
  /// Collects every rank's addends and weight. Returns false if the ranks should agree to skip the step.
  bool collect(std::size_t reduction);
  void report_once(const std::string& fault);

  const Trace& trace_;
  const Schedule& schedule_;
  const Memory& memory_;
  int rank_;
  bool exact_;
  bool reported_ = false;
  std::uint64_t step_number_ = 0;
  std::vector<Addends> by_rank_;
  /// Each rank's weight. Empty without `step_agreement`.
  std::vector<double> weights_;
};

}  // namespace gradsync::cli
