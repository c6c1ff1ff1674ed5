#include "reducer/files/json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "reducer/files/limits.hpp"

namespace gradsync::detail::json {
namespace {

/// A SAX pass before the real parse. It rejects deep nesting, counts the values and describes syntax errors.
class Validator : public nlohmann::json_sax<Value> {
 public:
  explicit Validator(std::string_view text) : text_(text) {}

  [[nodiscard]] std::size_t values() const { return values_; }

  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return --depth_ >= 0; }
  bool end_array() override { return --depth_ >= 0; }
  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool key(string_t& name) override {
    last_key_.assign(name, 0, 40);
    return count();
  }

  bool parse_error(std::size_t bytes_read, const std::string& /*token*/, const Value::exception& error) override {
    const std::string near = last_key_.empty() ? "" : fmt::format(", after the key {:?}", last_key_);
    // A crash can leave zeros in place of what was never written.
    if (bytes_read > text_.size() || text_[bytes_read - 1] == '\0') {
      throw CutShort("not valid JSON: it is cut short, or a bracket is not closed" + near);
    }
    // Keep only the cause: nlohmann::json adds a prefix, and quotes any amount of the input after it.
    std::string_view cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause = dash == std::string_view::npos ? "a number is out of range" : cause.substr(dash + 3);
    const std::string_view before = text_.substr(0, bytes_read - 1);
    const std::string line = text_.find('\n') == std::string_view::npos
                                 ? ""
                                 : fmt::format("line {}, ", std::ranges::count(before, '\n') + 1);
    reject("not valid JSON at {}column {}{}: {}", line, bytes_read - (before.rfind('\n') + 1), near,
           cause.substr(0, cause.find("; last read")));
  }

 private:
  bool count() { return ++values_ > 0; }
  bool enter() {
    if (++depth_ > limits::kNesting) reject("it is nested deeper than the limit of {}", limits::kNesting);
    return count();
  }

  std::string_view text_;
  std::string last_key_;
  int depth_ = 0;
  std::size_t values_ = 0;
};

std::string in_quotes(const char* key) { return fmt::format("\"{}\"", key); }

}  // namespace

Value parse(std::string_view text) {
  Validator validator(text);
  Value::sax_parse(text, &validator);
  // nlohmann::json allocates in a destructor, where bad_alloc ends the process. A trial allocation throws safely.
  constexpr std::size_t kMaxBytesPerValue = 160;
  ::operator delete(::operator new((validator.values() * kMaxBytesPerValue) + (4 * text.size())));
  return Value::parse(text);
}

void reject_value(std::string_view what, std::string_view expected, const Value& value) {
  const std::string shown = value.dump(-1, ' ', true);
  reject("{} must be {}, not {}{}", what, expected, shown.substr(0, 40), shown.size() > 40 ? "..." : "");
}

std::int64_t as_integer(const Value& value, std::string_view what, std::int64_t min, std::int64_t max) {
  const double exact = value.is_number() ? value.get<double>() : std::nan("");
  if (exact != std::floor(exact) || exact < static_cast<double>(min) || exact > static_cast<double>(max)) {
    reject_value(what, fmt::format("a whole number from {} to {}", min, max), value);
  }
  return static_cast<std::int64_t>(exact);
}

const Value* find(const Value& object, const char* key) {
  if (!object.is_object()) reject_value("it", "an object", object);
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Value& require(const Value& object, const char* key) {
  const Value* value = find(object, key);
  if (value == nullptr) reject("\"{}\" is missing", key);
  return *value;
}

const Value& list(const Value& object, const char* key) {
  const Value& value = require(object, key);
  if (!value.is_array()) reject_value(in_quotes(key), "a list", value);
  return value;
}

std::int64_t integer(const Value& object, const char* key, std::int64_t min, std::int64_t max) {
  return as_integer(require(object, key), in_quotes(key), min, max);
}

double number(const Value& object, const char* key) {
  const Value& value = require(object, key);
  if (!value.is_number() || value.get<double>() < 0) reject_value(in_quotes(key), "a number, 0 or more", value);
  return value.get<double>();
}

std::string text(const Value& object, const char* key) {
  const Value& value = require(object, key);
  if (!value.is_string()) reject_value(in_quotes(key), "a string", value);
  return value.get<std::string>();
}

std::string optional_text(const Value& object, const char* key) {
  return find(object, key) == nullptr ? "" : text(object, key);
}

bool flag(const Value& object, const char* key, bool fallback) {
  const Value* value = find(object, key);
  if (value != nullptr && !value->is_boolean()) reject_value(in_quotes(key), "true or false", *value);
  return value == nullptr ? fallback : value->get<bool>();
}

}  // namespace gradsync::detail::json
