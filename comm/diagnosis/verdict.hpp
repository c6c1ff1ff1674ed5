#pragma once

#include <optional>
#include <vector>

#include "comm/diagnosis/flight_recorder.hpp"

namespace gradsync::detail {

/// By rank, this one included. Nothing for a rank that did not answer.
using Answers = std::vector<std::optional<Status>>;

/// Who is holding up `subject`, an operation of rank `self`. After an error only ranks that differ or are silent are
/// named, since lateness causes none.
std::optional<Finding> judge(const FlightRecorder::Record& subject, int self, const Answers& answers,
                             Occasion occasion);

}  // namespace gradsync::detail
