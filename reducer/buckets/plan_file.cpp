
#include <map>

#include <gradsync/planning.hpp>

#include "comm/base/reject.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/files/document.hpp"

namespace gradsync {
namespace detail {
namespace {

constexpr const char* kPlanFormat = "gradsync-plan";

std::map<std::string_view, ParameterId> ids_by_name(const std::vector<Parameter>& parameters) {
  std::map<std::string_view, ParameterId> ids;
  for (const Parameter& parameter : parameters) {
    if (!ids.emplace(parameter.name, ids.size()).second) {
      reject("a plan file goes by names, but two parameters are called {:?}", parameter.name);
    }
  }
  return ids;
}

struct PlannedParameter {
  std::string name;
  std::size_t elements = 0;
  std::string dtype;
};

std::vector<PlannedParameter> planned_bucket(const json::Value& bucket) {
  return json::read_entries(bucket, "parameters", [](const json::Value& entry) {
    return PlannedParameter{json::text(entry, "name"),
                            static_cast<std::size_t>(json::integer(entry, "elements", 0, json::kLargestInteger)),
                            json::text(entry, "dtype")};
  });
}

Plan parse_plan(std::string_view text, const ParameterTable& table,
                const std::map<std::string_view, ParameterId>& ids) {
  if (text.substr(0, 100).find("gradsync-trace") != std::string_view::npos) reject("it is a trace, and not a plan");
  const json::Value document = json::parse(text);
  check_format(document, kPlanFormat);
  Plan plan;
  std::vector<bool> placed(table.size());
  for (const auto& bucket : json::read_entries(document, "buckets", planned_bucket)) {
    std::vector<ParameterId>& members = plan.buckets.emplace_back().parameters;
    for (const auto& [name, elements, dtype] : bucket) {
      const auto found = ids.find(name);
      if (found == ids.end()) reject("the plan is for another model: this one has no {:?}", name);
      const ParameterId id = members.emplace_back(found->second);
      placed[id] = true;
      if (elements != table.count(id) || dtype != name_of(table[id].dtype)) {
        reject("the plan is for another model: its {:?} has {} elements of {:?}, and not {} of \"{}\"", name, elements,
               dtype, table.count(id), name_of(table[id].dtype));
      }
    }
  }
  for (ParameterId id = 0; id < table.size(); ++id) {
    if (!placed[id]) reject("the plan is for another model: it lacks {}", table.quoted(id));
  }
  check_plan(plan, table);
  return plan;
}

}  // namespace
}  // namespace detail

Plan read_plan(const std::string& path, const std::vector<Parameter>& parameters) {
  const detail::ParameterTable table(parameters);
  return detail::interpret_file(
      path, [&](std::string_view text) { return detail::parse_plan(text, table, detail::ids_by_name(parameters)); });
}

std::string format_plan(const Plan& plan, const std::vector<Parameter>& parameters) {
  using Ordered = nlohmann::ordered_json;
  const detail::ParameterTable table(parameters);
  detail::check_plan(plan, table);
  detail::ids_by_name(parameters);
  Ordered buckets = Ordered::array();
  for (const Bucket& bucket : plan.buckets) {
    Ordered members = Ordered::array();
    for (const ParameterId id : bucket.parameters) {
      members.push_back({{"name", table[id].name}, {"elements", table.count(id)}, {"dtype", name_of(table[id].dtype)}});
    }
    buckets.push_back({{"parameters", std::move(members)}});
  }
  return detail::format_document({{"format", detail::kPlanFormat}, {"version", 1}, {"buckets", std::move(buckets)}});
}

}  // namespace gradsync
