// The command line of `gradsync run`. Its flags have torchrun's names, in both of torchrun's spellings.
#pragma once

#include "tools/cli/common/flags.hpp"
#include "tools/cli/run/run.hpp"

namespace gradsync::cli {

inline void add_run(CLI::App& app, RunOptions& options) {
  CLI::App& run = *app.add_subcommand("run", "Start a program's ranks on this host, without MPI");
  JobLayout& layout = options.layout;
  // This only serves the help text, because `take_program` hides the program from CLI11.
  run.add_option("PROGRAM")->description("The program, followed by its own arguments")->type_name("[ARGS...]");
  add_number(run, "-n,--nproc-per-node,--nproc_per_node", 1, 1024, "Start N ranks on this host", [&](int value) {
    layout.ranks_per_host = value;
  })->required();
  add_number(run, "--nnodes", 1, 1 << 20, "The number of hosts, which each run this command [1]",
             [&](int value) { layout.hosts = value; });
  add_number(run, "--node-rank,--node_rank", 0, 1 << 20, "This host's number, counting from 0",
             [&](int value) { layout.host_index = value; });
  run.add_option("--master-addr,--master_addr", layout.master_address, "The address of host 0 [127.0.0.1]")
      ->type_name("HOST");
  add_number(run, "--master-port,--master_port", 1, 65534,
             "MASTER_PORT; the store is on the next [free ports, or 29500 with several hosts]",
             [&](int value) { layout.master_port = value; });
  run.add_flag("--standalone")->description("Has no effect, because one host is the default");
  add_number(run, "--grace", 0.0, 1e6, "The time that ranks get to end before SIGKILL [5]", [&](double value) {
    options.grace = std::chrono::milliseconds(std::llround(value * 1e3));
  })->type_name("SECONDS");
  add_number(run, "--restarts", 0, 1 << 20, "Let an elastic job outlive its ranks, and start up to N of them again",
             [&](int value) { options.restarts = value; });
  add_number(run, "--spares", 0, 1024, "Start N more processes of an elastic job, which wait for a rank to be lost",
             [&](int value) { options.spares = value; });
  run.footer("Exit status: that of the first rank to fail, 128 plus the number of a signal, or 2 for bad usage.");
}

/// If the command is `run`, moves the program and its arguments to `options`. Returns how many words are left for
/// CLI11, which would take some of those for flags or lists.
inline int take_program(const CLI::App& app, int argc, char** argv, RunOptions& options) {
  if (argc < 2 || std::string_view(argv[1]) != "run") return argc;
  int own = 2;
  while (own < argc && argv[own][0] == '-' && std::string_view(argv[own]) != "--") {
    const CLI::Option* flag = app.get_subcommand("run")->get_option_no_throw(argv[own]);
    own += flag != nullptr && flag->get_items_expected_max() > 0 ? 2 : 1;
  }
  if (own >= argc) return argc;
  options.command.assign(argv + own + (std::string_view(argv[own]) == "--" ? 1 : 0), argv + argc);
  return own;
}

/// Applies the defaults and checks that depend on several flags.
inline RunOptions complete_run_options(RunOptions options, const CLI::App& run) {
  JobLayout& layout = options.layout;
  if (options.command.empty()) throw CLI::RequiredError("PROGRAM");
  if (layout.master_address.empty()) throw CLI::ValidationError("--master-addr", "the address is empty");
  if (layout.host_index >= layout.hosts) {
    throw CLI::ValidationError("--node-rank",
                               fmt::format("{} is not less than --nnodes, {}", layout.host_index, layout.hosts));
  }
  if (layout.hosts == 1) return options;
  for (const char* flag : {"--node-rank", "--master-addr"}) {
    if (run.count(flag) == 0) throw CLI::RequiredError(fmt::format("With several hosts, {}", flag));
  }
  if ((options.restarts || options.spares) && std::getenv("GRADSYNC_TOKEN") == nullptr) {
    throw CLI::ValidationError(
        "With several hosts, --restarts and --spares need the same secret in GRADSYNC_TOKEN on all of them, by which "
        "the "
        "store knows a new process");
  }
  layout.master_port = layout.master_port.value_or(29500);
  return options;
}

}  // namespace gradsync::cli
