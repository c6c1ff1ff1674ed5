#pragma once

#include <cstdint>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"
#include "tools/cli/replay/schedule.hpp"

namespace gradsync::cli {

/// Holds a rank's results to the serial reference. It works that out from the trace alone, with no communication.
class Checker {
 public:
  struct Outcome {
    std::uint64_t wrong = 0;
    /// Of the results' bits, to compare across ranks where they need not be the reference's. Otherwise 0.
    std::uint64_t checksum = 0;
  };

  Checker(const Trace& trace, const Schedule& schedule, const Memory& memory, int rank, bool exact);

  /// The first wrong element is reported on standard error.
  Outcome check(const Step& step, std::size_t reduction);

 private:
  /// Works out what all ranks bring. Returns false if the step must be skipped.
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
  /// Empty without `step_agreement`.
  std::vector<double> weights_;
};

}  // namespace gradsync::cli
