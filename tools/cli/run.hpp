#pragma once

namespace gradsync::cli {

/// The whole command. Returns its exit status.
int run(int argc, char** argv);

}  // namespace gradsync::cli
