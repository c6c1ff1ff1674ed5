#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// The relevant fields of one profiler event or execution trace node, as text. One object is reused for all events, so
/// that reading does not allocate.
struct RawEvent {
  std::string name, category, phase, time, duration, thread, correlation, collective, sequence;
  /// The type and shape of the first input.
  std::string type;
  std::vector<std::int64_t> shape;
  bool has_shape = false;
  bool has_type = false;
  /// How many of the inputs are floating-point tensors.
  std::size_t floating_tensors = 0;

  void clear() {
    for (std::string* text :
         {&name, &category, &phase, &time, &duration, &thread, &correlation, &collective, &sequence, &type})
      text->clear();
    shape.clear();
    has_shape = has_type = false;
    floating_tensors = 0;
  }

  /// Call once for each input, in order.
  void add_type(std::string_view input_type);
};

/// Accepts `16`, `16.0` and `1.6e1`.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// Adds the event to `events`, or returns false if the import does not need it. Throws `BadInput`.
bool keep_event(const RawEvent& event, Events& events, TensorKinds& kinds);

}  // namespace gradsync::cli
