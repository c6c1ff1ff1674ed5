#include "reducer/buckets/bucketing.hpp"

#include <algorithm>
#include <map>

#include <gradsync/planning.hpp>

#include "comm/base/reject.hpp"

namespace gradsync::detail {
namespace {

/// Takes the end off `bucket` and returns it, or returns an empty bucket if that would not pay.
Bucket split_off_end(Bucket& bucket, const ParameterTable& table, std::size_t limit_bytes) {
  // Sending less than this earlier does not pay for one more collective.
  constexpr std::size_t kLeastGainBytes = std::size_t{2} << 20;
  std::vector<ParameterId>& ids = bucket.parameters;
  auto cut = ids.end() - 1;
  for (std::size_t size_bytes = table.size_bytes(*cut); cut != ids.begin(); --cut) {
    size_bytes += table.size_bytes(cut[-1]);
    if (size_bytes > limit_bytes) break;
  }
  std::size_t early_bytes = 0;
  for (auto id = ids.begin(); id != cut; ++id) early_bytes += table.size_bytes(*id);
  if (early_bytes < kLeastGainBytes) return {};
  Bucket end{{cut, ids.end()}};
  ids.erase(cut, ids.end());
  return end;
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
      const bool splits = limits.small_last && filling.remaining == 0;
      Bucket end = splits ? split_off_end(filling.bucket, table, limits.first_bytes) : Bucket();
      plan.buckets.push_back(std::move(filling.bucket));
      if (!end.parameters.empty()) plan.buckets.push_back(std::move(end));
      filling = {limits.later_bytes, filling.remaining};
    }
  }
  // Another type's bucket may be full only after the first part of one that has been split.
  std::vector<std::size_t> position(table.size());
  for (std::size_t index = 0; index < order.size(); ++index) position[order[index]] = index;
  std::ranges::sort(plan.buckets, {}, [&](const Bucket& bucket) { return position[bucket.parameters.back()]; });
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
