#pragma once

#include <string>
#include <vector>

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// The fields of one event or node that may matter, as their text. It is reused, so reading allocates nothing.
struct Record {
  std::string name, category, phase, time, duration, thread, correlation;
  /// Of the first input.
  std::string type;
  std::vector<std::int64_t> shape;
  bool has_shape = false;
  bool has_type = false;

  void clear() {
    for (std::string* text : {&name, &category, &phase, &time, &duration, &thread, &correlation, &type}) text->clear();
    shape.clear();
    has_shape = has_type = false;
  }
};

/// Adds the record to the events, and returns false if it does not matter. Throws `BadInput`.
bool keep(const Record& record, Events& events, TensorKinds& kinds);

}  // namespace gradsync::cli
