// The command line of `gradsync bench` and its modes.
#pragma once

#include "tools/cli/bench/options.hpp"
#include "tools/cli/common/flags.hpp"

namespace gradsync::cli {

/// Accepts gradsync's names and those of nccl-tests.
inline DType parse_dtype(const std::string& name, const std::string& flag) {
  return static_cast<DType>(
      position_of(name, std::array{"f64", "f32", "f16", "bf16", "double", "float", "half", "bfloat16"}, flag) % 4);
}

/// Accepts gradsync's names and those of nccl-tests.
inline Collective parse_collective(const std::string& name) {
  constexpr std::array kNcclTestsNames{"all_reduce", "reduce_scatter", "all_gather"};
  const auto* theirs = std::ranges::find(kNcclTestsNames, name);
  return static_cast<Collective>(theirs != kNcclTestsNames.end()
                                     ? static_cast<std::size_t>(theirs - kNcclTestsNames.begin())
                                     : position_of(name, kCollectiveNames, "COLLECTIVE"));
}

inline void add_timing_flags(CLI::App& app, BenchOptions& options) {
  const auto add_count = [&](const char* flag, std::size_t& target, std::size_t min, const char* help) {
    add_number(app, flag, min, std::size_t{1'000'000}, help, [&](std::size_t value) { target = value; });
  };
  add_count("-n,--iters", options.iterations, 1, "Iterations in a run [20]");
  add_count("-w,--warmup-iters,--warmup_iters", options.warmup_iterations, 0, "Untimed iterations first [5]");
  add_count("--runs", options.runs, 1, "Runs of gradsync and of its peer, in turn [5]");
  add_timeout_and_json(app, options);
}

inline void add_bench_job_flags(CLI::App& app, BenchOptions& options) {
  add_ranks(app, options);
  NcclOptions& nccl = options.nccl;
  app.add_flag("--blocking-launches", nccl.blocking_launches,
               "Launch on the calling thread even where NCCL may connect");
  app.add_flag("!--no-compare-collectives", nccl.compare_collectives,
               "Do not compare collectives across the ranks first");
  app.add_flag_callback(
      "--no-register-memory", [&] { nccl.register_memory = false; }, "Do not register arenas with NCCL");
  add_number(app, "--min-ctas", 1, 64, "The fewest blocks of a collective [NCCL's]",
             [&](int value) { nccl.min_ctas = value; });
  add_number(app, "--max-ctas", 1, 64, "The most blocks of a collective [NCCL's]",
             [&](int value) { nccl.max_ctas = value; });
  add_number(app, "--max-kernel-blocks", 1, 1 << 20, "The most blocks of gradsync's kernels [4 for each processor]",
             [&](int value) { nccl.max_kernel_blocks = value; });
  const auto reject_gpus = [](const std::string&) {
    throw CLI::ValidationError("-g", "each rank has one GPU, so give --ranks");
  };
  app.add_option_function<std::string>("-g,--ngpus", reject_gpus)->group("");
  add_timing_flags(app, options);
}

inline std::vector<CLI::Option*> add_size_sweep_flags(CLI::App& bench, BenchOptions& options) {
  const auto set_dtype = [&](const std::string& name) { options.dtype = parse_dtype(name, "-d"); };
  return {bench.add_option("COLLECTIVE")
              ->description(fmt::format("Any of {} [allreduce]", fmt::join(kCollectiveNames, ", ")))
              ->expected(1, CLI::detail::expected_max_vector_size)
              ->allow_extra_args()
              ->type_name(""),
          add_size(bench, "-b,--minbytes", options.min_bytes, "The first size [8]"),
          add_size(bench, "-e,--maxbytes", options.max_bytes, "The last size [32M]"),
          add_number(bench, "-f,--stepfactor", std::size_t{2}, std::size_t{1024}, "Multiply the size by N [4]",
                     [&](std::size_t value) { options.factor = value; }),
          bench.add_option_function<std::string>("-d,--datatype", set_dtype, "The elements' type [f32]")
              ->type_name("f64|f32|f16|bf16"),
          bench.add_flag("--own-memory", options.own_memory, "Use ordinary memory, and not the group's `allocate`")};
}

inline void add_bench(CLI::App& app, BenchOptions& options) {
  CLI::App& bench = *app.add_subcommand("bench", "Time collectives beside the bare calls of NCCL or MPI");
  const std::vector<CLI::Option*> sweep = add_size_sweep_flags(bench, options);
  add_bench_job_flags(bench, options);
  bench.require_subcommand(0, 1);
  const auto add_mode = [&](BenchMode mode, const char* help) -> CLI::App& {
    CLI::App& command = *bench.add_subcommand(kBenchModeNames.at(static_cast<std::size_t>(mode)), help);
    for (CLI::Option* option : sweep) command.excludes(option);
    return *command.callback([mode, &options] { options.mode = mode; });
  };

  CLI::App& trace = add_mode(BenchMode::trace, "Time a trace's whole step, beside hand-written loops");
  add_trace(trace, options.traces);
  add_storage(trace, options.storage);
  add_wire_dtype(trace, options.wire_dtype);
  add_bench_job_flags(trace, options);

  CLI::App& kernels = add_mode(BenchMode::kernels, "Time the CUDA kernels on a trace's buckets, beside a plain copy");
  add_trace(kernels, options.traces);
  add_timing_flags(kernels, options);

  add_bench_job_flags(
      add_mode(BenchMode::launch, "Time what a hook costs its caller, with and without a bucket to launch"), options);
}

/// Applies the defaults and checks that depend on several flags.
inline BenchOptions complete_bench_options(BenchOptions options, const CLI::App& bench) {
  // Collectives are parsed last, so that the value of an unknown flag is not reported as a bad collective.
  if (bench.count("COLLECTIVE") > 0) options.collectives.clear();
  for (const std::string& name : bench.get_option("COLLECTIVE")->results())
    options.collectives.push_back(parse_collective(name));
  if (bench.count("-e") == 0) options.max_bytes = std::max(options.max_bytes, options.min_bytes);
  if (bench.count("-b") == 0) options.min_bytes = std::min(options.max_bytes, options.min_bytes);
  if (options.min_bytes > options.max_bytes) {
    throw CLI::ValidationError("-b", fmt::format("{} is more than -e, {}", options.min_bytes, options.max_bytes));
  }
  if (options.mode == BenchMode::kernels) {
    options.ranks = 1;
    options.backend = Backend::nccl;
  }
  return options;
}

}  // namespace gradsync::cli
