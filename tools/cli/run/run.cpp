#include "tools/cli/run/run.hpp"

#include "comm/bootstrap/launch_environment.hpp"
#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/run/restarter.hpp"

namespace gradsync::cli {

namespace {

int report(const std::string& name, const ProcessFailure& failure) {
  print_diagnostic(fmt::format("{} {}, so the job ends", name, describe(failure)));
  return failure.signal == 0 ? failure.status : 128 + failure.signal;
}

}  // namespace

int run_job(const RunOptions& options) {
  if (const auto outer = detail::evidence_of_other_ranks(); outer && options.layout.hosts == 1) {
    print_diagnostic(fmt::format("warning: {}, but without --nnodes these ranks form a job of their own", *outer));
  }
  const HostJob job(options.layout);
  const std::vector<Process> ranks = job.ranks({.command = options.command});
  if (!options.restarts && !options.spares) {
    const auto on_failure = [&](const ProcessFailure& failure) {
      return report(fmt::format("rank {}", options.layout.rank_of(failure.index)), failure);
    };
    return Supervisor::run(ranks, {.on_failure = on_failure, .grace = options.grace});
  }
  Restarter restarter(job, ranks, options.restarts.value_or(0), options.spares.value_or(0));
  return Supervisor::run(
      restarter.processes(),
      {.on_failure = [&](const ProcessFailure& failure) { return report(restarter.name_of(failure.index), failure); },
       .grace = options.grace,
       .remedy = [&](const ProcessFailure& failure) { return restarter.remedy(failure); },
       .unwanted = [&] { return restarter.unwanted(); }});
}

}  // namespace gradsync::cli
