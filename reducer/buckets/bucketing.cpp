#include "reducer/buckets/bucketing.hpp"

#include <algorithm>
#include <map>

#include <gradsync/planning.hpp>

#include "comm/base/reject.hpp"

namespace gradsync::detail {
namespace {

void split_last_bucket(Plan& plan, const ParameterTable& table, std::span<const ParameterId> order,
                       std::size_t limit_bytes) {
  // Sending less than this earlier does not pay for one more collective.
  constexpr std::size_t kLeastGainBytes = std::size_t{2} << 20;
  std::vector<ParameterId> early = plan.buckets.back().parameters;
  std::vector<ParameterId> last;
  for (std::size_t size_bytes = 0; !early.empty(); early.pop_back()) {
    size_bytes += table.size_bytes(early.back());
    if (size_bytes > limit_bytes && !last.empty()) break;
    last.push_back(early.back());
  }
  std::size_t early_bytes = 0;
  for (const ParameterId id : early) early_bytes += table.size_bytes(id);
  if (early_bytes < kLeastGainBytes) return;
  plan.buckets.back().parameters = std::move(early);
  plan.buckets.push_back({{last.rbegin(), last.rend()}});
  // Another type's bucket may be full only after the first of these two.
  std::vector<std::size_t> position(table.size());
  for (std::size_t index = 0; index < order.size(); ++index) position[order[index]] = index;
  std::ranges::sort(plan.buckets, {}, [&](const Bucket& bucket) { return position[bucket.parameters.back()]; });
}

}  // namespace

std::vector<ParameterId> complete_order(std::span<const ParameterId> seen, std::size_t parameter_count) {
  std::vector<ParameterId> order(seen.begin(), seen.end());
  std::vector<bool> placed(parameter_count);
  for (const ParameterId id : seen) placed[id] = true;
  for (ParameterId id = parameter_count; id-- > 0;) {
    if (!placed[id]) order.push_back(id);
  }
  return order;
}

Plan make_plan(const ParameterTable& table, std::span<const ParameterId> order, BucketLimits limits) {
  struct Open {
    std::size_t limit_bytes;
    std::size_t remaining = 0;
    std::size_t size_bytes = 0;
    Bucket bucket{};
  };
  std::map<DType, Open> open;
  for (const ParameterId id : order) ++open.try_emplace(table[id].dtype, limits.first_bytes).first->second.remaining;

  Plan plan;
  for (const ParameterId id : order) {
    Open& filling = open.at(table[id].dtype);
    filling.bucket.parameters.push_back(id);
    filling.size_bytes += table.size_bytes(id);
    if (--filling.remaining == 0 || filling.size_bytes >= filling.limit_bytes) {
      plan.buckets.push_back(std::move(filling.bucket));
      filling = {limits.later_bytes, filling.remaining};
    }
  }
  if (limits.small_last && !plan.buckets.empty()) split_last_bucket(plan, table, order, limits.first_bytes);
  return plan;
}

void check_plan(const Plan& plan, const ParameterTable& table) {
  std::vector<bool> placed(table.size());
  for (std::size_t index = 0; index < plan.buckets.size(); ++index) {
    const auto& members = plan.buckets[index].parameters;
    if (members.empty()) reject("Reducer: bucket {} of the plan is empty", index);
    for (const ParameterId id : members) {
      table.check_id("Reducer: in the plan", id);
      if (placed[id]) reject("Reducer: the plan has {} twice", table.quoted(id));
      placed[id] = true;
      if (table[id].dtype != table[members[0]].dtype) {
        reject("Reducer: bucket {} of the plan mixes {} ({}) with {} ({})", index, table.quoted(members[0]),
               name_of(table[members[0]].dtype), table.quoted(id), name_of(table[id].dtype));
      }
    }
  }
  for (ParameterId id = 0; id < table.size(); ++id) {
    if (!placed[id]) reject("Reducer: the plan lacks {}", table.quoted(id));
  }
}

void load_plan(ReducerOptions& options, const ParameterTable& table) {
  if (options.plan && !options.plan_file.empty()) reject("Reducer: give `plan` or `plan_file`, and not both");
  if (!options.plan_file.empty()) options.plan = read_plan(options.plan_file, table.parameters());
  if (options.plan) check_plan(*options.plan, table);
}

}  // namespace gradsync::detail
