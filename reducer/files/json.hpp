// Reading JSON that a person may have written. A wrong value is a `UsageError` that names its key.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "comm/base/reject.hpp"

namespace gradsync::detail::json {

using Value = nlohmann::json;

/// Integers up to this are exact in a double, so they survive being written as floating-point numbers.
inline constexpr std::int64_t kLargestInteger = (std::int64_t{1} << 53) - 1;

/// Thrown for a text that is a valid start of a JSON document, but is truncated.
class CutShort : public Error {
 public:
  using Error::Error;
};

/// Throws `CutShort`, or a `UsageError` with the place of a syntax error.
Value parse(std::string_view text);

[[noreturn]] void reject_value(std::string_view what, std::string_view expected, const Value& value);
/// `what` names the value in the error. `16.0` and `1.6e1` are whole numbers too.
std::int64_t as_integer(const Value& value, std::string_view what, std::int64_t min, std::int64_t max);

/// Returns null if the key is absent or its value is null.
const Value* find(const Value& object, const char* key);
const Value& require(const Value& object, const char* key);
const Value& list(const Value& object, const char* key);
std::int64_t integer(const Value& object, const char* key, std::int64_t min, std::int64_t max);
double number(const Value& object, const char* key);
std::string text(const Value& object, const char* key);
std::string optional_text(const Value& object, const char* key);
bool flag(const Value& object, const char* key, bool fallback);

/// Returns `read(object[key])`, and prefixes the key to any `UsageError` that it throws.
template <class Read>
auto read_member(const Value& object, const char* key, Read read) {
  const Value& member = require(object, key);
  try {
    return read(member);
  } catch (const UsageError& error) {
    reject("{}: {}", key, error.what());
  }
}

/// Maps `read` over the list `object[key]`, and prefixes `key[index]` to any `UsageError` that it throws.
template <class Read>
auto read_entries(const Value& object, const char* key, Read read) {
  const Value& entries = list(object, key);
  std::vector<std::invoke_result_t<Read, const Value&>> all;
  all.reserve(entries.size());
  try {
    for (const Value& entry : entries) all.push_back(read(entry));
  } catch (const UsageError& error) {
    reject("{}[{}]: {}", key, all.size(), error.what());
  }
  return all;
}

}  // namespace gradsync::detail::json
