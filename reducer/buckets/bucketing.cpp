#include "reducer/buckets/bucketing.hpp"

#include <map>

#include <gradsync/planning.hpp>

#include "comm/base/reject.hpp"

namespace gradsync::detail {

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
