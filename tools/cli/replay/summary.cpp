#include "tools/cli/replay/summary.hpp"

#include <fmt/format.h>

#include "tools/cli/common/report_json.hpp"

namespace gradsync::cli {

void print_heading(const ReplayOptions& options, const Trace& trace, const ProcessGroup& group) {
  const bool on_nccl = group.backend() == "nccl";
  const char* reason = "";
  if (options.backend == Backend::automatic && !on_nccl) {
    reason = GRADSYNC_HAS_NCCL ? " (not every rank has a GPU)" : " (this build has no NCCL)";
  }
  print_title(trace, options.traces);
  fmt::print("{} over {}{}, storage {}{}{}\n", counted(static_cast<std::uint64_t>(group.size()), "rank"),
             title_of_backend(group.backend()), reason, name_of(options.storage), options.sharded ? ", sharded" : "",
             options.wire_dtype ? fmt::format(", wire type {}", name_of(*options.wire_dtype)) : "");
  flush_report();
}

void print_table(const Summary& summary) {
  fmt::print("\nThe last step on rank 0, in ms since begin:\n{:>8} {:>11} {:>10} {:>10} {:>10} {:>10} {:>12}\n",
             "bucket", "size", "ready", "launched", "started", "done", "bandwidth");
  for (std::size_t index = 0; index < summary.timings.size(); ++index) {
    const BucketTiming& bucket = summary.timings[index];
    const auto size_bytes = static_cast<double>(bucket.size_bytes);
    const double took_us = bucket.done_us - bucket.started_us;
    const bool moved = summary.ranks > 1 && took_us > 0;
    fmt::print("{:>8} {:>11} {:>10.2f} {:>10.2f} {:>10.2f} {:>10.2f} {:>12}\n", index, format_bytes(size_bytes),
               bucket.ready_us / 1e3, bucket.launched_us / 1e3, bucket.started_us / 1e3, bucket.done_us / 1e3,
               moved ? fmt::format("{:.2f} GB/s", size_bytes / took_us / 1e3) : "-");
  }

  if (summary.sparse_bytes > 0)
    fmt::print("and {} sent for sparse rows\n", format_bytes(static_cast<double>(summary.sparse_bytes)));

  fmt::print("\nstep     {:9.2f} ms   slowest rank, median of {}\n", summary.step_ms,
             counted(summary.timed_steps, "step"));
  fmt::print("exposed  {:9.2f} ms   spent in the Reducer's calls; {} a step\n", summary.exposed_ms,
             counted(summary.collectives, "collective"));
  fmt::print("iteration{:9.2f} ms   with forward, and any allgather and accumulation\n", summary.iteration_ms);
  if (summary.skipped_steps > 0) fmt::print("all ranks agreed to skip {}\n", counted(summary.skipped_steps, "step"));
  const char* rounding = summary.exact ? "bit for bit" : "within rounding";
  fmt::print("{}: {} wrong of {}, checked {}\n", summary.wrong == 0 ? "RIGHT" : "WRONG",
             fmt::group_digits(summary.wrong), counted(summary.checked, "element"),
             summary.narrowed ? "within the wire type's error bound" : rounding);
  flush_report();
}

void print_json(const Summary& summary, const Trace& trace) {
  print_report({{"backend", summary.backend},
                {"ranks", summary.ranks},
                {"gradient_bytes", gradient_bytes(trace.parameters)},
                {"wrong", summary.wrong},
                {"skipped_steps", summary.skipped_steps},
                {"collectives_per_step", summary.collectives},
                {"step_ms", summary.step_ms},
                {"exposed_ms", summary.exposed_ms},
                {"iteration_ms", summary.iteration_ms},
                {"sparse_bytes", summary.sparse_bytes},
                {"buckets", buckets_json(summary.plan, trace.parameters)}});
}

}  // namespace gradsync::cli
