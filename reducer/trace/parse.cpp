#include "reducer/trace/parse.hpp"

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "comm/refuse.hpp"
#include "reducer/trace/limits.hpp"

namespace gradsync::detail {
namespace {

using Json = nlohmann::json;

constexpr std::int64_t kVersion = 1;

/// Sees a line before any of it is kept, to refuse what is too deep, to count its values, and to word what is not JSON.
struct Scout : nlohmann::json_sax<Json> {
  int depth = 0;
  std::size_t values = 0;

  bool count() { return ++values > 0; }
  bool enter() {
    count();
    if (++depth > limits::kNesting) refuse("it is nested deeper than the limit of {}", limits::kNesting);
    return true;
  }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return --depth >= 0; }
  bool end_array() override { return --depth >= 0; }
  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool key(string_t& /*value*/) override { return count(); }
  bool parse_error(std::size_t column, const std::string& /*token*/, const Json::exception& error) override {
    // The library's message has a prefix of its own, and goes on to quote the input at any length.
    std::string_view cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause = dash == std::string_view::npos ? "a number is out of range" : cause.substr(dash + 3);
    throw NotJson(fmt::format("not valid JSON at column {}: {}", column, cause.substr(0, cause.find("; last read"))));
  }
};

Json parse_object(std::string_view line) {
  if (line.starts_with("\xFF\xFE") || line.starts_with("\xFE\xFF")) refuse("the file is UTF-16; save it as UTF-8");
  Scout scout;
  Json::sax_parse(line, &scout);
  // The library allocates while it destroys a document, so running out of memory inside it would end the process.
  constexpr std::size_t kMostBytesPerValue = 160;
  ::operator delete(::operator new((scout.values * kMostBytesPerValue) + (4 * line.size())));
  Json value = Json::parse(line);
  if (!value.is_object()) refuse("each line must be a JSON object");
  return value;
}

[[noreturn]] void refuse_value(std::string_view what, std::string_view expected, const Json& value) {
  const std::string text = value.dump(-1, ' ', true);
  refuse("{} must be {}, not {}{}", what, expected, text.substr(0, 40), text.size() > 40 ? "..." : "");
}

/// A key whose value is null counts as absent.
const Json* find(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Json& require(const Json& object, const char* key) {
  const Json* value = find(object, key);
  if (value == nullptr) refuse("\"{}\" is missing", key);
  return *value;
}

std::int64_t integer(const Json& value, std::string_view what, std::int64_t least, std::int64_t most) {
  const double number = value.is_number() ? value.get<double>() : std::nan("");
  if (number != std::floor(number) || number < static_cast<double>(least) || number > static_cast<double>(most)) {
    refuse_value(what, fmt::format("a whole number from {} to {}", least, most), value);
  }
  return static_cast<std::int64_t>(number);
}

double microseconds(const Json& value, std::string_view what) {
  if (!value.is_number() || value.get<double>() < 0 || value.get<double>() > limits::kMicroseconds) {
    refuse_value(what, "a number of microseconds, from 0 to a day", value);
  }
  return value.get<double>();
}

bool flag(const Json& object, const char* key, bool fallback) {
  const Json* value = find(object, key);
  if (value != nullptr && !value->is_boolean()) refuse_value(fmt::format("\"{}\"", key), "true or false", *value);
  return value == nullptr ? fallback : value->get<bool>();
}

std::string text(const Json* value, const char* key) {
  if (value != nullptr && !value->is_string()) refuse_value(fmt::format("\"{}\"", key), "a string", *value);
  return value == nullptr ? "" : value->get<std::string>();
}

const Json& list(const Json& object, const char* key) {
  const Json& value = require(object, key);
  if (!value.is_array()) refuse_value(fmt::format("\"{}\"", key), "a list", value);
  return value;
}

// Whole numbers up to here are exact in a double, whichever way a writer spells them.
constexpr std::int64_t kLargestInteger = (std::int64_t{1} << 53) - 1;

Parameter parse_parameter(const Json& entry) {
  if (!entry.is_object()) refuse_value("it", "an object", entry);
  Parameter parameter{.name = text(&require(entry, "name"), "name")};
  for (const Json& extent : list(entry, "shape")) {
    parameter.shape.push_back(integer(extent, "a dimension", 0, kLargestInteger));
  }
  element_count(parameter);
  if (const Json* hooks = find(entry, "hooks")) {
    parameter.hooks = static_cast<int>(integer(*hooks, "\"hooks\"", 1, std::numeric_limits<int>::max()));
  }
  const Json& dtype = require(entry, "dtype");
  for (const DType known : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    parameter.dtype = known;
    if (dtype == name_of(known)) return parameter;
  }
  refuse_value("\"dtype\"", "f64, f32, f16 or bf16", dtype);
}

double parse_value(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "inf") return std::numeric_limits<double>::infinity();
  if (value == "-inf") return -std::numeric_limits<double>::infinity();
  if (value == "nan") return std::numeric_limits<double>::quiet_NaN();
  refuse_value("a value", R"(a number, "inf", "-inf" or "nan")", value);
}

TraceFiring parse_firing(const Json& entry, std::size_t parameter_count) {
  if (!entry.is_array() || entry.size() < 2 || entry.size() > 3) {
    refuse_value("it", "[parameter, microseconds] or [parameter, microseconds, values]", entry);
  }
  if (parameter_count == 0) refuse("the header has no parameters");
  const auto last = static_cast<std::int64_t>(parameter_count) - 1;
  TraceFiring firing{static_cast<ParameterId>(integer(entry[0], "the parameter index", 0, last)),
                     microseconds(entry[1], "the time")};
  if (entry.size() == 2 || entry[2].is_null()) return firing;
  if (!entry[2].is_array()) {
    firing.values.push_back(parse_value(entry[2]));
    return firing;
  }
  if (entry[2].empty()) refuse("the list of values is empty");
  for (const Json& value : entry[2]) firing.values.push_back(parse_value(value));
  return firing;
}

/// Parses each entry of a list, and names the entry in what is thrown.
template <class Parse>
auto parse_entries(const Json& object, const char* key, Parse parse) {
  const Json& entries = list(object, key);
  std::vector<std::invoke_result_t<Parse, const Json&>> parsed;
  parsed.reserve(entries.size());
  try {
    for (const Json& entry : entries) parsed.push_back(parse(entry));
  } catch (const UsageError& error) {
    refuse("{}[{}]: {}", key, parsed.size(), error.what());
  }
  return parsed;
}

}  // namespace

Header parse_header(std::string_view line) {
  const Json header = parse_object(line);
  if (const Json* format = find(header, "format"); format == nullptr || *format != "gradsync-trace") {
    refuse(R"(not a gradsync trace: the first line must have "format": "gradsync-trace")");
  }
  if (const auto version = integer(require(header, "version"), "\"version\"", 1, kLargestInteger); version > kVersion) {
    refuse("the trace has version {}, but this gradsync reads up to version {}", version, kVersion);
  }
  if (list(header, "parameters").size() > limits::kParameters) {
    refuse("there are more parameters than the limit of {}", limits::kParameters);
  }
  Trace trace{.name = text(find(header, "name"), "name"),
              .source = text(find(header, "source"), "source"),
              .parameters = parse_entries(header, "parameters", parse_parameter),
              .find_unused_parameters = flag(header, "find_unused_parameters", false),
              .step_agreement = flag(header, "step_agreement", false)};
  std::unordered_set<std::string_view> names;
  for (const Parameter& parameter : trace.parameters) {
    if (!names.insert(parameter.name).second) refuse("two parameters are named {:?}", parameter.name);
  }
  const Json* numbering = find(header, "numbering");
  return {std::move(trace), numbering != nullptr && *numbering == "by-rank"};
}

TracePass parse_pass(std::string_view line, std::size_t parameter_count) {
  const Json object = parse_object(line);
  if (object.contains("format") && !object.contains("step")) {
    refuse("this is a second header; give the files of a recording separately instead of joining them");
  }
  TracePass pass{
      .step = integer(require(object, "step"), "\"step\"", 0, kLargestInteger),
      .sync = flag(object, "sync", true),
      .ready = parse_entries(object, "ready", [&](const Json& entry) { return parse_firing(entry, parameter_count); }),
      .abandon = flag(object, "abandon", false)};
  if (const Json* rank = find(object, "rank")) {
    pass.rank = static_cast<int>(integer(*rank, "\"rank\"", 0, limits::kRanks - 1));
  }
  if (const Json* forward = find(object, "forward_us")) pass.forward_us = microseconds(*forward, "\"forward_us\"");
  if (const Json* backward = find(object, "backward_us")) {
    pass.backward_us = microseconds(*backward, "\"backward_us\"");
  } else if (!pass.ready.empty()) {
    pass.backward_us = pass.ready.back().at_us;
  }
  if (const Json* weight = find(object, "weight")) {
    if (!weight->is_number() || weight->get<double>() < 0) refuse_value("\"weight\"", "a number, 0 or more", *weight);
    pass.weight = weight->get<double>();
  }
  return pass;
}

}  // namespace gradsync::detail
