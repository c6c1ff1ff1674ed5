#pragma once

#include <string>
#include <vector>

namespace gradsync::cli {

struct ImportOptions {
  /// Profile files, or folders of them.
  std::vector<std::string> profiles;
  std::string output;
  bool json = false;
};

/// `gradsync import`: turns PyTorch profiles into a trace. `read_events` extracts each file's events, `find_passes`
/// groups them into backward passes, and `TraceBuilder` merges the ranks and writes the trace.
void import_profiles(const ImportOptions& options);

}  // namespace gradsync::cli
