// The command line of `gradsync import`.
#pragma once

#include "tools/cli/common/flags.hpp"
#include "tools/cli/import/import.hpp"

namespace gradsync::cli {

inline void add_import(CLI::App& app, ImportOptions& options) {
  CLI::App& command = *app.add_subcommand("import", "Turn PyTorch profiles into a gradient trace");
  command
      .add_option("PROFILE", options.profiles,
                  "Kineto profiles or execution traces, gzipped or not, or a folder of them")
      ->required()
      ->type_name("");
  add_file(command, "-o,--output", options.output, "The trace to write")->required();
  add_json(command, options.json);
}

}  // namespace gradsync::cli
