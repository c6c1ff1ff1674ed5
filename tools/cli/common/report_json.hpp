#pragma once

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "tools/cli/common/report_text.hpp"

namespace gradsync::cli {

using Json = nlohmann::ordered_json;

/// Serialises to one line. Bytes that are not UTF-8, as a path may have, are replaced.
inline std::string json_text(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

inline void print_report(const Json& report) {
  fmt::print("{}\n", json_text(report));
  flush_report();
}

inline Json buckets_json(const Plan& plan, const std::vector<Parameter>& parameters) {
  Json buckets = Json::array();
  for (const Bucket& bucket : plan.buckets) {
    std::size_t elements = 0;
    std::vector<std::string_view> names;
    for (const ParameterId id : bucket.parameters) {
      elements += parameters[id].sparse_rows > 0 ? 0 : element_count(parameters[id]);
      names.emplace_back(parameters[id].name);
    }
    buckets.push_back({{"elements", elements}, {"parameters", names}});
  }
  return buckets;
}

}  // namespace gradsync::cli
