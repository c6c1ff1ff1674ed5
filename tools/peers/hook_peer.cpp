// usage: hook_peer TRACE, on every rank
//
// Times the trace's step with no computing, through a communication hook that only averages and without one. The two
// take turns within one process, so the machine's drift from run to run, which exceeds their difference, affects both
// alike.
#include <algorithm>
#include <array>
#include <cstdio>

#include <gradsync/init.hpp>
#include <gradsync/reducer.hpp>
#include <gradsync/trace.hpp>

namespace {

double step_ms(const gradsync::ProcessGroup& group, gradsync::Reducer& reducer, const gradsync::TracePass& pass) {
  reducer.zero_gradients();
  group.barrier();
  const auto start = std::chrono::steady_clock::now();
  reducer.begin();
  for (const gradsync::TraceFiring& firing : pass.ready) reducer.mark_ready(firing.parameter);
  reducer.finish();
  const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
  group.barrier();
  return took.count();
}

void average(const gradsync::GradBucket& bucket, const gradsync::ProcessGroup& group) {
  group.allreduce(bucket.buffers, {.op = gradsync::ReduceOp::mean}).wait();
}

}  // namespace

int main(int argc, char** argv) {
  constexpr std::size_t kSteps = 151;
  const gradsync::Trace trace = gradsync::read_trace({argv + 1, argv + argc});
  const gradsync::ProcessGroup group = gradsync::init();
  gradsync::Reducer built_in(group, trace.parameters);
  gradsync::Reducer hooked(group, trace.parameters, {.comm_hook = {"mean", average}});
  std::array<std::vector<double>, 2> times_ms;
  while (times_ms[0].size() < kSteps) {
    times_ms[0].push_back(step_ms(group, built_in, trace.passes.at(0)));
    times_ms[1].push_back(step_ms(group, hooked, trace.passes.at(0)));
  }
  for (std::vector<double>& times : times_ms) std::ranges::sort(times);
  if (group.rank() == 0)
    std::printf("{\"built_in_ms\": %f, \"hook_ms\": %f}\n", times_ms[0][kSteps / 2], times_ms[1][kSteps / 2]);
}
