#pragma once

#include <string>
#include <vector>

namespace gradsync::cli {

struct ImportOptions {
  /// Files, and folders of them.
  std::vector<std::string> profiles;
  std::string output;
  bool json = false;
};

void import_profiles(const ImportOptions& options);

}  // namespace gradsync::cli
