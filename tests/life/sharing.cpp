#include <fmt/core.h>

#include <fstream>

#include "tests/life/scenario.hpp"

namespace gradsync::test::life {
namespace {

/// Returns the kind of mapping that contains `address`: "memfd", "/dev/shm" or "private".
std::string_view kind_of_memory(const void* address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::size_t begin = std::stoul(line, nullptr, 16);
    const std::size_t end = std::stoul(line.substr(line.find('-') + 1), nullptr, 16);
    if (reinterpret_cast<std::uintptr_t>(address) - begin >= end - begin) continue;
    if (line.find("gradsync-") == std::string::npos) break;
    expect(line.ends_with("(deleted)"), "a file with no name");
    return line.find("/memfd:") != std::string::npos ? "memfd" : "/dev/shm";
  }
  return "private";
}

}  // namespace

// The argument is the size of the gradients in KiB.
void train_and_split(const Job& job) {
  const ProcessGroup group = job.make_group();
  const std::vector<Parameter> parameters{{.shape = {std::stol(job.argument) * 256}}};
  Reducer reducer(group, parameters);
  check_step(group, reducer);
  const std::optional<ProcessGroup> part = group.split(0, -job.rank);
  if (!part) return expect(false, "a part");
  Reducer second(*part, parameters);
  check_step(*part, second);
  check_step(group, reducer);
  fmt::print("first {}, second {}\n", kind_of_memory(reducer.arena().data()), kind_of_memory(second.arena().data()));
}

}  // namespace gradsync::test::life
