#include "reducer/step_agreement.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

namespace gradsync::detail {
namespace {

using RanksByStep = std::map<std::int64_t, std::vector<int>>;

/// The ranks outside the largest camp are to blame, or all of them if there is a tie.
Report report_difference(const RanksByStep& ranks_by_step) {
  std::vector<std::pair<std::int64_t, std::vector<int>>> camps(ranks_by_step.begin(), ranks_by_step.end());
  std::ranges::stable_sort(camps, {}, [](const auto& camp) { return -std::ssize(camp.second); });
  Report report{fmt::format("the ranks' step numbers differ: {} brought step {}, but {} brought step {}",
                            name_ranks(camps[0].second), camps[0].first, name_ranks(camps[1].second), camps[1].first)};
  for (const auto& [step, ranks] : std::span(camps).subspan(camps[0].second.size() == camps[1].second.size() ? 0 : 1)) {
    report.culprits.insert(report.culprits.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(report.culprits);
  return report;
}

}  // namespace

StepAgreement::StepAgreement(Backend& backend, bool deterministic)
    : backend_(backend),
      ranks_(static_cast<std::size_t>(backend.context().size)),
      deterministic_(deterministic),
      opening_(backend, (2 * ranks_) + 2, DType::f64),
      closing_(backend, 1, DType::u8) {}

Ticket StepAgreement::open(const Claim& claim, std::int64_t step) {
  const auto self = static_cast<std::size_t>(backend_.context().rank);
  const auto values = opening_.values<double>();
  std::ranges::fill(values, 0);
  values[self] = values[ranks_] = claim.weight;
  values[ranks_ + 1] = claim.out_of_data ? 0 : 1;
  values[ranks_ + 2 + self] = static_cast<double>(claim.step.value_or(-1) + 1);
  return opening_.reduce({.what = "the exchange of weights", .step = step}, {.deterministic = deterministic_});
}

Ticket StepAgreement::close(bool abandoned, std::int64_t step) {
  closing_.values<std::uint8_t>()[0] = abandoned ? 1 : 0;
  return closing_.reduce({.what = "the exchange of outcomes", .step = step});
}

bool StepAgreement::all_out_of_data() { return opening_.values<double>()[ranks_ + 1] == 0; }

StepAgreement::Outcome StepAgreement::outcome() {
  const bool abandoned = closing_.values<std::uint8_t>()[0] != 0;
  const auto values = opening_.values<double>();
  const auto steps = values.last(ranks_);
  const double largest = std::ranges::max(steps);
  if (std::ranges::any_of(steps, [&](double step) { return step != 0 && step != largest; })) {
    RanksByStep ranks_by_step;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      if (steps[rank] != 0) ranks_by_step[static_cast<std::int64_t>(steps[rank]) - 1].push_back(static_cast<int>(rank));
    }
    backend_.context().failure->raise(report_difference(ranks_by_step));
  }
  return {largest == 0 ? std::nullopt : std::optional(static_cast<std::int64_t>(largest) - 1), values[ranks_],
          abandoned || values[ranks_] == 0};
}

}  // namespace gradsync::detail
