#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// The fields of one event or node that may matter, as their text. It is reused, so reading allocates nothing.
struct Record {
  std::string name, category, phase, time, duration, thread, correlation, collective, sequence;
  /// Of the first input.
  std::string type;
  std::vector<std::int64_t> shape;
  bool has_shape = false;
  bool has_type = false;
  /// Of all the inputs.
  std::size_t floating_tensors = 0;

  void clear() {
    for (std::string* text :
         {&name, &category, &phase, &time, &duration, &thread, &correlation, &collective, &sequence, &type})
      text->clear();
    shape.clear();
    has_shape = has_type = false;
    floating_tensors = 0;
  }

  /// Takes the types of the inputs, one by one.
  void add_type(std::string_view input_type);
};

/// However it is spelt: `16`, `16.0` or `1.6e1`.
std::optional<std::int64_t> whole_number_in(std::string_view text);

/// Adds the record to the events, and returns false if it does not matter. Throws `BadInput`.
bool keep(const Record& record, Events& events, TensorKinds& kinds);

}  // namespace gradsync::cli
