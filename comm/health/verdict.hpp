#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "comm/health/flight_recorder.hpp"

namespace gradsync::detail {

/// What an inquiry has learnt of one rank.
struct Testimony {
  /// To the last question. A `pending` rank has not answered, but may only be slow.
  enum class Reply : std::uint8_t { answered, pending, silent };

  /// Its last answer, which is to an earlier question unless it has `answered`.
  std::optional<Status> status{};
  Reply reply = Reply::answered;
};

/// By rank, this one included.
using Testimonies = std::vector<Testimony>;

/// Who is holding up `subject`, an operation of rank `self`; nothing if there is no evidence. After an error only ranks
/// that differ, have left or are silent are named, since lateness causes none.
std::optional<Finding> judge(const FlightRecorder::Record& subject, int self, const Testimonies& answers,
                             Occasion occasion);

/// Those of the `departed` ranks that left without doing their part of `subject`.
std::optional<Finding> judge_departures(const FlightRecorder::Record& subject, int self,
                                        const std::map<int, Status>& departed);

}  // namespace gradsync::detail
