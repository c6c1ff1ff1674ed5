// What `replay` prints.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>

#include "tools/cli/replay/options.hpp"

namespace gradsync::cli {

struct Summary {
  std::string_view backend;
  int ranks = 0;
  /// Whether results were checked bit for bit, and not within an error bound.
  bool exact = false;
  std::size_t warmup_steps = 0;
  std::size_t timed_steps = 0;
  /// How many of the warm-up and timed steps the ranks agreed to skip.
  std::size_t skipped_steps = 0;
  /// Wrong elements, summed over all ranks and steps.
  std::uint64_t wrong = 0;
  double step_ms = 0;
  double exposed_ms = 0;
  double iteration_ms = 0;
  /// How many elements were checked, summed like `wrong`.
  std::uint64_t checked = 0;
  /// Whether any gradient was sent in a narrower type than its own.
  bool narrowed = false;
  Plan plan{};
  // These describe the last step.
  std::size_t collectives = 0;
  std::size_t sparse_bytes = 0;
  std::vector<BucketTiming> timings{};
};

void print_heading(const ReplayOptions& options, const Trace& trace, const ProcessGroup& group);
void print_table(const Summary& summary);
void print_json(const Summary& summary, const Trace& trace);

}  // namespace gradsync::cli
