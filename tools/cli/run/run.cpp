#include "tools/cli/run/run.hpp"

#include <cstring>

#include "comm/bootstrap/launch_environment.hpp"
#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {

int run_job(const RunOptions& options) {
  const auto report = [&](const ProcessFailure& failure) {
    const int rank = options.layout.rank_of(failure.index);
    const std::string how = failure.signal == 0
                                ? fmt::format("exited with status {}", failure.status)
                                : fmt::format("was ended by signal {} ({})", failure.signal, strsignal(failure.signal));
    print_diagnostic(fmt::format("rank {} {}, so the job ends", rank, how));
    return failure.signal == 0 ? failure.status : 128 + failure.signal;
  };
  if (const auto outer = detail::evidence_of_other_ranks(); outer && options.layout.hosts == 1) {
    print_diagnostic(fmt::format("warning: {}, but without --nnodes these ranks form a job of their own", *outer));
  }
  const HostJob job(options.layout);
  return Supervisor::run(job.ranks({.command = options.command}), {.on_failure = report, .grace = options.grace});
}

}  // namespace gradsync::cli
