// A libFuzzer target; see tests/fuzz. Any input must either be rejected with the documented error, or give a readable
// trace, a usable cost model or a plan.
#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <string>

#include <gradsync/planning.hpp>

#include "tools/cli/common/exit_status.hpp"
#include "tools/cli/import/trace_builder.hpp"
#include "tools/cli/replay/schedule.hpp"

namespace gradsync {
namespace {

std::string file_with(std::string_view text) {
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, text.data(), text.size(), 0) != std::ssize(text)) std::abort();
  return "/proc/self/fd/" + std::to_string(file);
}

template <class Rejection>
auto unless_rejected(auto read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Rejection&) {
    return std::nullopt;
  }
}

std::string imported(const std::string& path, int ranks) {
  cli::TensorKinds kinds;
  cli::Notices notices;
  std::vector<cli::Profile> profiles{cli::find_passes(path, cli::read_events(path, kinds, [](double) {}), notices)};
  if (ranks > 1) {
    profiles.push_back(profiles[0]);
    profiles[1].rank = 5;
  }
  std::string trace;
  cli::TraceBuilder(std::move(profiles), kinds, notices).write("", [&](std::string_view text) { trace += text; });
  return trace;
}

void plan_for(const Trace& trace, const CostModel& model) {
  Scenario scenario{.ranks = model.between_hosts ? 64 : 2};
  scenario.options.plan = fastest_plan(trace, model, scenario);
  if (!std::isfinite(predict(trace, model, scenario).step_us)) std::abort();
}

}  // namespace
}  // namespace gradsync

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace gradsync;
  const Trace small{.parameters = {{"w", {1 << 20}}, {"b", {1}}}, .passes = {{.ready = {{1, 5}, {0, 900}}}}};
  const std::string path = file_with({data, size});
  unless_rejected<FileError>([&] { return read_plan(path, small.parameters); });
  if (const auto model = unless_rejected<FileError>([&] { return read_cost_model(path); })) plan_for(small, *model);
  if (const auto text = unless_rejected<cli::BadInput>([&] { return imported(path, size % 4 == 0 ? 2 : 1); })) {
    const Trace trace = read_trace({file_with(*text)});
    const cli::Schedule playable(trace, 3);
    plan_for(trace, {link_of(10, 1)});
  }
  return 0;
}
