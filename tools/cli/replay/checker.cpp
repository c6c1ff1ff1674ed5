#include "tools/cli/replay/checker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {

Checker::Checker(const Trace& trace, const Schedule& schedule, const Memory& memory, int rank, bool exact)
    : trace_(trace),
      schedule_(schedule),
      memory_(memory),
      rank_(rank),
      exact_(exact),
      by_rank_(static_cast<std::size_t>(schedule.ranks()), Addends(trace.parameters.size())) {}

bool Checker::collect(std::size_t reduction) {
  bool abandoned = false;
  weights_.clear();
  for (int rank = 0; rank < schedule_.ranks(); ++rank) {
    Addends& addends = by_rank_[static_cast<std::size_t>(rank)];
    for (auto& of_parameter : addends) of_parameter.clear();
    const std::vector<ScheduledPass> window = schedule_.window(reduction, rank);
    for (const ScheduledPass& scheduled : window)
      collect_addends(*scheduled.pass, scheduled.step_number, rank, addends);
    if (trace_.step_agreement) weights_.push_back(window.empty() ? 0 : window.back().pass->weight);
    if (window.empty()) continue;
    step_number_ = window.back().step_number;
    abandoned = abandoned || window.back().pass->abandon;
  }
  return !trace_.step_agreement || (!abandoned && std::ranges::max(weights_) > 0);
}

Checker::Outcome Checker::check(const Step& step, std::size_t reduction) {
  Outcome outcome;
  const bool due = collect(reduction);
  if (step.reduced() != due || (trace_.step_agreement && std::cmp_not_equal(step.number(), step_number_))) {
    report_once(fmt::format("it is reported as {} step {}", step.reduced() ? "reduced" : "skipped", step.number()));
    ++outcome.wrong;
  }
  if (!due) return outcome;

  std::vector<std::span<const Addend>> addends;
  for (ParameterId id = 0; id < trace_.parameters.size(); ++id) {
    addends.clear();
    for (const Addends& of_rank : by_rank_) addends.emplace_back(of_rank[id]);
    const Gradient gradient = step.gradient(id);
    const bool used = std::ranges::any_of(addends, [](const auto& own) { return !own.empty(); });
    if (step.used(id) != used) {
      outcome.wrong += std::max<std::size_t>(gradient.count, 1);
      report_once(fmt::format("{:?} is reported as {}", trace_.parameters[id].name, used ? "unused" : "used"));
    }
    memory_.for_each_chunk(gradient, Memory::Access::read, [&](const HostChunk& chunk) {
      const Mismatches mismatches = compare(chunk, addends, exact_, weights_);
      outcome.wrong += mismatches.wrong;
      if (mismatches.wrong > 0) {
        report_once(fmt::format("{:?}[{}] is {}, but should be {}", trace_.parameters[id].name, mismatches.index,
                                mismatches.got, mismatches.expected));
      }
      if (exact_) return;
      const std::string_view bits(reinterpret_cast<const char*>(chunk.data), chunk.count * size_of(chunk.dtype));
      outcome.checksum = (outcome.checksum * 31) + std::hash<std::string_view>()(bits);
    });
  }
  return outcome;
}

void Checker::report_once(const std::string& fault) {
  if (!std::exchange(reported_, true))
    print_diagnostic(fmt::format("rank {}: wrong result at step {}: {}", rank_, step_number_, fault));
}

}  // namespace gradsync::cli
