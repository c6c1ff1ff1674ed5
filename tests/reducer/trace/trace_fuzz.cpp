// For libFuzzer; see tests/fuzz. Whatever a file holds, it is read and scheduled, or rejected with the right error.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <string>

#include <gradsync/trace.hpp>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/replay/schedule.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace gradsync;
  static const int file = memfd_create("trace", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size)) std::abort();
  try {
    const Trace trace = read_trace({"/proc/self/fd/" + std::to_string(file)});
    const cli::Schedule schedule(trace, 3);
    for (std::size_t reduction = 0; reduction <= schedule.reductions_per_cycle(); ++reduction) {
      const auto window = schedule.window(reduction, static_cast<int>(size % 3));
      if (window.empty() ? !trace.step_agreement : !window.back().pass->sync) std::abort();
    }
    return 0;
  } catch (const FileError&) {
    return 0;
  } catch (const cli::BadInput&) {
    return 0;
  }
}
