#include "reducer/trace/parse.hpp"

#include <limits>
#include <unordered_set>

#include "comm/base/reject.hpp"
#include "reducer/files/json.hpp"
#include "reducer/files/limits.hpp"

namespace gradsync::detail {
namespace {

constexpr std::int64_t kVersion = 2;

json::Value parse_object(std::string_view line) {
  if (line.starts_with("\xFF\xFE") || line.starts_with("\xFE\xFF")) reject("the file is UTF-16; save it as UTF-8");
  json::Value value = json::parse(line);
  if (!value.is_object()) reject("each line must be a JSON object");
  return value;
}

double microseconds(const json::Value& value, std::string_view what) {
  if (!value.is_number() || value.get<double>() < 0 || value.get<double>() > limits::kMicroseconds) {
    json::reject_value(what, "a number of microseconds, from 0 to a day", value);
  }
  return value.get<double>();
}

Parameter parse_parameter(const json::Value& entry, std::int64_t version) {
  Parameter parameter{.name = json::text(entry, "name")};
  for (const json::Value& extent : json::list(entry, "shape")) {
    parameter.shape.push_back(json::as_integer(extent, "a dimension in \"shape\"", 0, json::kLargestInteger));
  }
  element_count(parameter);
  if (json::find(entry, "hooks") != nullptr) {
    parameter.hooks = static_cast<int>(json::integer(entry, "hooks", 1, std::numeric_limits<int>::max()));
  }
  if (version >= 2 && json::find(entry, "sparse_rows") != nullptr) {
    parameter.sparse_rows =
        static_cast<std::size_t>(json::integer(entry, "sparse_rows", 1, std::numeric_limits<int>::max()));
    if (parameter.shape.empty() || element_count(parameter) == 0)
      reject("{:?} is sparse, but its shape has no rows of elements", parameter.name);
  }
  const json::Value& dtype = json::require(entry, "dtype");
  for (const DType known : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    parameter.dtype = known;
    if (dtype == name_of(known)) return parameter;
  }
  json::reject_value("\"dtype\"", "f64, f32, f16 or bf16", dtype);
}

double parse_value(const json::Value& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "inf") return std::numeric_limits<double>::infinity();
  if (value == "-inf") return -std::numeric_limits<double>::infinity();
  if (value == "nan") return std::numeric_limits<double>::quiet_NaN();
  json::reject_value("a value", R"(a number, "inf", "-inf" or "nan")", value);
}

void parse_rows(const json::Value& entry, const Parameter& parameter, TraceFiring& firing) {
  if ((entry.size() == 4) != (parameter.sparse_rows > 0)) {
    reject("{:?} is {}", parameter.name,
           parameter.sparse_rows > 0 ? "sparse, so it needs [parameter, microseconds, values, rows]"
                                     : R"(given rows, which need "sparse_rows" and "version": 2)");
  }
  if (parameter.sparse_rows == 0) return;
  const json::Value& rows = entry[3];
  const auto most = static_cast<std::int64_t>(parameter.sparse_rows);
  firing.row_count = static_cast<std::size_t>(
      json::as_integer(rows.is_array() ? json::Value(rows.size()) : rows, "the number of rows", 0, most));
  if (!rows.is_array()) return;
  for (const json::Value& row : rows) firing.rows.push_back(json::as_integer(row, "a row", 0, parameter.shape[0] - 1));
}

TraceFiring parse_firing(const json::Value& entry, const std::vector<Parameter>& parameters) {
  if (!entry.is_array() || entry.size() < 2 || entry.size() > 4) {
    json::reject_value("it", "[parameter, microseconds] or [parameter, microseconds, values]", entry);
  }
  if (parameters.empty()) reject("the header has no parameters");
  const auto last = std::ssize(parameters) - 1;
  TraceFiring firing{static_cast<ParameterId>(json::as_integer(entry[0], "the parameter index", 0, last)),
                     microseconds(entry[1], "the time")};
  parse_rows(entry, parameters[firing.parameter], firing);
  if (entry.size() == 2 || entry[2].is_null()) return firing;
  if (!entry[2].is_array()) {
    firing.values.push_back(parse_value(entry[2]));
    return firing;
  }
  if (entry[2].empty()) reject("the list of values is empty");
  for (const json::Value& value : entry[2]) firing.values.push_back(parse_value(value));
  return firing;
}

}  // namespace

Header parse_header(std::string_view line) {
  const json::Value header = parse_object(line);
  if (const json::Value* format = json::find(header, "format"); format == nullptr || *format != "gradsync-trace") {
    reject(R"(not a gradsync trace: the first line must have "format": "gradsync-trace")");
  }
  const auto version = json::integer(header, "version", 1, json::kLargestInteger);
  if (version > kVersion) {
    reject("the trace has version {}, but this gradsync reads up to version {}", version, kVersion);
  }
  if (json::list(header, "parameters").size() > limits::kParameters) {
    reject("there are more parameters than the limit of {}", limits::kParameters);
  }
  Trace trace{.name = json::optional_text(header, "name"),
              .source = json::optional_text(header, "source"),
              .parameters = json::read_entries(
                  header, "parameters", [&](const json::Value& entry) { return parse_parameter(entry, version); }),
              .find_unused_parameters = json::flag(header, "find_unused_parameters", false),
              .step_agreement = json::flag(header, "step_agreement", false)};
  std::unordered_set<std::string_view> names;
  for (const Parameter& parameter : trace.parameters) {
    if (!names.insert(parameter.name).second) reject("two parameters are named {:?}", parameter.name);
  }
  const json::Value* numbering = json::find(header, "numbering");
  if (numbering != nullptr && *numbering != "by-rank") json::reject_value(R"("numbering")", R"("by-rank")", *numbering);
  return {std::move(trace), numbering != nullptr};
}

TracePass parse_pass(std::string_view line, const std::vector<Parameter>& parameters) {
  const json::Value object = parse_object(line);
  if (object.contains("format") && !object.contains("step")) {
    reject("this is a second header; give the files of a recording separately instead of joining them");
  }
  TracePass pass{.step = json::integer(object, "step", 0, json::kLargestInteger),
                 .sync = json::flag(object, "sync", true),
                 .ready = json::read_entries(object, "ready",
                                             [&](const json::Value& entry) { return parse_firing(entry, parameters); }),
                 .abandon = json::flag(object, "abandon", false)};
  if (json::find(object, "rank") != nullptr) {
    pass.rank = static_cast<int>(json::integer(object, "rank", 0, limits::kRanks - 1));
  }
  if (const json::Value* forward = json::find(object, "forward_us"))
    pass.forward_us = microseconds(*forward, "\"forward_us\"");
  if (const json::Value* backward = json::find(object, "backward_us")) {
    pass.backward_us = microseconds(*backward, "\"backward_us\"");
  } else if (!pass.ready.empty()) {
    pass.backward_us = pass.ready.back().at_us;
  }
  if (json::find(object, "weight") != nullptr) pass.weight = json::number(object, "weight");
  return pass;
}

}  // namespace gradsync::detail
