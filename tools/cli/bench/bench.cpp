#include "tools/cli/bench/bench.hpp"

#include "tools/cli/bench/context.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {
namespace {

void check_bench_resources(const BenchOptions& options, const Trace& trace, int host_ranks) {
  if (options.wire_dtype == DType::i8 || std::ranges::any_of(trace.parameters, &Parameter::sparse_rows)) {
    throw BadInput(
        "bench has no peer for the 8-bit wire or sparse rows; time those with `gradsync replay --compute none`");
  }
  if (!options.traces.empty() && gradient_bytes(trace.parameters) == 0) {
    throw BadInput(options.traces[0] + ":1: the gradients have no elements, so there is nothing to time");
  }
  if (options.mode == BenchMode::collectives && options.max_bytes < size_of(options.dtype)) {
    throw BadInput(
        fmt::format("-e: {} bytes are less than one element, so there is nothing to time", options.max_bytes));
  }
  const double copies = options.storage == Storage::staged ? 3 : 2;
  const double needed = options.traces.empty()
                            ? static_cast<double>(options.max_bytes) * (host_ranks + std::min(host_ranks, 1))
                            : static_cast<double>(gradient_bytes(trace.parameters)) * copies * host_ranks;
  if (const double present = host_memory_bytes(); needed > present) {
    throw BadInput(fmt::format("{} need {}, but there is {} of memory",
                               counted(static_cast<std::uint64_t>(host_ranks), "rank"), format_bytes(needed),
                               format_bytes(present)));
  }
}

bool bench(const BenchOptions& options, const Trace& trace, const ProcessGroup& group) {
  BenchContext context(options, group);
  abort_group_on_error(group, [&] {
    if (options.mode == BenchMode::collectives) bench_collectives(context);
    if (options.mode == BenchMode::trace) bench_trace(context, trace);
    if (options.mode == BenchMode::launch) bench_launch(context);
#if GRADSYNC_HAS_NCCL
    if (options.mode == BenchMode::kernels) bench_kernels(context, trace);
#endif
  });
  return context.table.finish();
}

}  // namespace

RankProgram bench_program(const BenchOptions& options, std::shared_ptr<const Trace> trace) {
  return {[&options, trace](int host_ranks) { check_bench_resources(options, *trace, host_ranks); },
          [&options, trace = std::move(trace)](const ProcessGroup& group) {
            return abort_group_on_error(group, [&] { return bench(options, *trace, group); });
          }};
}

}  // namespace gradsync::cli
