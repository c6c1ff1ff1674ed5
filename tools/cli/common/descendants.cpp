#include "tools/cli/common/descendants.hpp"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

namespace gradsync::cli {
namespace {

/// Returns 0 if the process has gone. Its file reads "PID (NAME) STATE PARENT ...", and NAME may hold any character.
pid_t parent_of(const std::filesystem::path& process) {
  std::string text;
  std::getline(std::ifstream(process / "stat"), text, '\0');
  char state = 0;
  pid_t parent = 0;
  std::istringstream(text.substr(text.rfind(')') + 1)) >> state >> parent;
  return parent;
}

}  // namespace

std::vector<pid_t> descendants() {
  std::error_code error;
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) return {};
  std::map<pid_t, std::vector<pid_t>> children;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end; entry.increment(error)) {
    const auto process = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    if (process > 0) children[parent_of(entry->path())].push_back(process);
  }
  std::vector<pid_t> found = children[getpid()];
  for (std::size_t next = 0; next < found.size(); ++next) {
    if (const auto more = children.extract(found[next])) {
      found.insert(found.end(), more.mapped().begin(), more.mapped().end());
    }
  }
  return found;
}

}  // namespace gradsync::cli
