#include "reducer/buckets/bucketing.hpp"

#include <algorithm>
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

Plan make_plan(const Model& model, std::span<const ParameterId> order, BucketLimits limits) {
  struct Open {
    std::size_t limit_bytes;
    std::size_t remaining = 0;
    std::size_t size_bytes = 0;
    Bucket bucket{};
  };
  std::map<DType, Open> open;
  for (const ParameterId id : order) ++open.try_emplace(model[id].dtype, limits.first_bytes).first->second.remaining;

  Plan plan;
  for (const ParameterId id : order) {
    Open& filling = open.at(model[id].dtype);
    filling.bucket.parameters.push_back(id);
    filling.size_bytes += model.size_bytes(id);
    if (--filling.remaining == 0 || filling.size_bytes >= filling.limit_bytes) {
      plan.buckets.push_back(std::move(filling.bucket));
      filling = {limits.later_bytes, filling.remaining};
    }
  }
  return plan;
}

void check_plan(const Plan& plan, const Model& model) {
  std::vector<bool> placed(model.size());
  for (std::size_t index = 0; index < plan.buckets.size(); ++index) {
    const auto& members = plan.buckets[index].parameters;
    if (members.empty()) refuse("Reducer: bucket {} of the plan is empty", index);
    for (const ParameterId id : members) {
      model.check_id("Reducer: in the plan", id);
      if (placed[id]) refuse("Reducer: the plan has {} twice", model.quoted(id));
      placed[id] = true;
      if (model[id].dtype != model[members[0]].dtype) {
        refuse("Reducer: bucket {} of the plan mixes {} ({}) with {} ({})", index, model.quoted(members[0]),
               name_of(model[members[0]].dtype), model.quoted(id), name_of(model[id].dtype));
      }
    }
  }
  for (ParameterId id = 0; id < model.size(); ++id) {
    if (!placed[id]) refuse("Reducer: the plan lacks {}", model.quoted(id));
  }
}

void settle_plan(ReducerOptions& options, const Model& model) {
  if (options.plan && !options.plan_file.empty()) refuse("Reducer: give `plan` or `plan_file`, and not both");
  if (!options.plan_file.empty()) options.plan = read_plan(options.plan_file, model.parameters());
  if (options.plan) check_plan(*options.plan, model);
}

}  // namespace gradsync::detail
