#include "tools/cli/checker.hpp"

#include <fmt/format.h>

#include <functional>
#include <utility>

#include "tools/cli/status.hpp"

namespace gradsync::cli {

Checker::Checker(const Trace& trace, const Schedule& schedule, const Memory& memory, int rank, bool exact)
    : trace_(trace),
      schedule_(schedule),
      memory_(memory),
      rank_(rank),
      exact_(exact),
      by_rank_(static_cast<std::size_t>(schedule.ranks()), Addends(trace.parameters.size())) {}

void Checker::note(std::size_t turn) {
  for (int rank = 0; rank < schedule_.ranks(); ++rank) {
    collect_addends(schedule_.pass(turn, rank), schedule_.step_number(turn), rank,
                    by_rank_[static_cast<std::size_t>(rank)]);
  }
}

Checker::Outcome Checker::check(const Step& step, std::uint64_t step_number) {
  Outcome outcome;
  std::vector<std::span<const Addend>> addends;
  for (ParameterId id = 0; id < trace_.parameters.size(); ++id) {
    addends.clear();
    for (const Addends& of_rank : by_rank_) addends.emplace_back(of_rank[id]);
    const Gradient gradient = step.gradient(id);
    const bool used = std::ranges::any_of(addends, [](const auto& own) { return !own.empty(); });
    if (step.used(id) != used) {
      outcome.wrong += std::max<std::size_t>(gradient.count, 1);
      report_once(step_number, id, used ? " is reported as unused" : " is reported as used");
    }
    memory_.for_each_stretch(gradient, Memory::Access::read, [&](const Stretch& stretch) {
      const Verdict verdict = compare(stretch, addends, exact_);
      outcome.wrong += verdict.wrong;
      if (verdict.wrong > 0) {
        report_once(step_number, id,
                    fmt::format("[{}] is {}, but should be {}", verdict.index, verdict.got, verdict.expected));
      }
      if (exact_) return;
      const std::string_view bits(reinterpret_cast<const char*>(stretch.data), stretch.count * size_of(stretch.dtype));
      outcome.checksum = (outcome.checksum * 31) + std::hash<std::string_view>()(bits);
    });
    for (Addends& of_rank : by_rank_) of_rank[id].clear();
  }
  return outcome;
}

void Checker::report_once(std::uint64_t step_number, ParameterId id, const std::string& fault) {
  if (std::exchange(reported_, true)) return;
  complain(
      fmt::format("rank {}: wrong result at step {}: {:?}{}", rank_, step_number, trace_.parameters[id].name, fault));
}

}  // namespace gradsync::cli
