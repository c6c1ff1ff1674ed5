#include "tools/cli/replay/checker.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {

Checker::Checker(const Trace& trace, const Schedule& schedule, const Memory& memory, const ReplayOptions& options,
                 int rank, bool exact)
    : trace_(trace),
      schedule_(schedule),
      memory_(memory),
      options_(options),
      rank_(rank),
      exact_(exact),
      by_rank_(static_cast<std::size_t>(schedule.ranks()), Addends(trace.parameters.size())) {}

std::optional<DType> Checker::narrower_wire(ParameterId id) const {
  const Parameter& parameter = trace_.parameters[id];
  const DType wire = options_.wire_dtype.value_or(DType::f32);
  const bool narrows = parameter.dtype != DType::f64 && size_of(wire) < size_of(parameter.dtype);
  return narrows && parameter.sparse_rows == 0 && schedule_.ranks() > 1 ? std::optional(wire) : std::nullopt;
}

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

Checker::Outcome Checker::check(const Reducer& reducer, const Step& step, std::size_t reduction) {
  Outcome outcome;
  const bool due = collect(reduction);
  if (step.reduced() != due || (trace_.step_agreement && std::cmp_not_equal(step.number(), step_number_))) {
    report_once(fmt::format("it is reported as {} step {}", step.reduced() ? "reduced" : "skipped", step.number()));
    ++outcome.wrong;
  }
  if (!due) return outcome;

  for (ParameterId id = 0; id < trace_.parameters.size(); ++id) {
    addends_.clear();
    for (const Addends& of_rank : by_rank_) addends_.emplace_back(of_rank[id]);
    const bool used = std::ranges::any_of(addends_, [](const auto& own) { return !own.empty(); });
    if (step.used(id) != used) {
      outcome.wrong += std::max<std::size_t>(element_count(trace_.parameters[id]), 1);
      report_once(fmt::format("{:?} is reported as {}", trace_.parameters[id].name, used ? "unused" : "used"));
    }
    trace_.parameters[id].sparse_rows > 0 ? check_sparse(step, id, outcome) : check_dense(reducer, step, id, outcome);
  }
  return outcome;
}

void Checker::check_dense(const Reducer& reducer, const Step& step, ParameterId id, Outcome& outcome) {
  const Gradient gradient = step.gradient(id);
  const std::optional<DType> wire = narrower_wire(id);
  const auto check_chunk = [&](const HostChunk& chunk) {
    outcome.checked += chunk.count;
    tally(compare(chunk, addends_, exact_, weights_, wire), id, outcome);
    if ((exact_ && !wire) || options_.sharded) return;
    const std::string_view bits(reinterpret_cast<const char*>(chunk.data), chunk.count * size_of(chunk.dtype));
    outcome.checksum = (outcome.checksum * 31) + std::hash<std::string_view>()(bits);
  };
  if (options_.sharded || wire != DType::i8)
    return memory_.for_each_chunk(gradient, reducer.shard(id), Memory::Access::read, check_chunk);
  // The 8-bit wire's blocks count from the start of each rank's shard, even without sharding.
  for (int owner = 0; owner < schedule_.ranks(); ++owner) {
    memory_.for_each_chunk(gradient, element_shard(gradient.count, schedule_.ranks(), owner), Memory::Access::read,
                           check_chunk);
  }
}

void Checker::check_sparse(const Step& step, ParameterId id, Outcome& outcome) {
  const SparseRows rows = step.rows(id);
  outcome.checked += rows.values.count;
  tally(compare_rows(trace_.parameters[id], memory_.read<std::int64_t>(rows.indices),
                     memory_.read<std::byte>(rows.values).data(), addends_, weights_),
        id, outcome);
}

void Checker::tally(const Mismatches& mismatches, ParameterId id, Outcome& outcome) {
  if (mismatches.wrong == 0) return;
  outcome.wrong += mismatches.wrong;
  report_once(fmt::format("{:?}[{}] is {}, but should be {}", trace_.parameters[id].name, mismatches.index,
                          mismatches.got, mismatches.expected));
}

void Checker::report_once(const std::string& fault) {
  if (!std::exchange(reported_, true))
    print_diagnostic(fmt::format("rank {}: wrong result at step {}: {}", rank_, step_number_, fault));
}

}  // namespace gradsync::cli
