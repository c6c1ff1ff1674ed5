#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "comm/health/flight_recorder.hpp"

namespace gradsync::detail {

struct PeerStatus {
  /// Whether the rank has answered the last question. A `pending` rank may just be slow; a `silent` one has timed out.
  enum class Reply : std::uint8_t { answered, pending, silent };

  /// The rank's latest answer, which belongs to an earlier question unless `reply` is `answered`.
  std::optional<Status> status{};
  Reply reply = Reply::answered;
};

/// One entry for each rank, including this one.
using PeerStatuses = std::vector<PeerStatus>;

/// Finds the ranks that hold up `subject`, an operation of rank `self`, or returns nothing if there is no evidence. It
/// looks first for collectives launched in different orders, then for mismatched collectives, then for ranks that have
/// left, are silent or are stragglers. Stragglers are not blamed for an error, since being late does not cause one.
std::optional<Finding> judge(const FlightRecorder::Record& subject, int self, const PeerStatuses& answers,
                             Trigger trigger);

/// Whether `subject` cannot finish without `rank`.
bool takes_part(int rank, const FlightRecorder::Record& subject);

/// Words the cause of a failure for ranks whose processes have ended without leaving the group.
std::string describe_loss(std::span<const int> ranks);

/// Blames the `departed` ranks that left the group without issuing their part of `subject`, if there are any.
std::optional<Finding> judge_departures(const FlightRecorder::Record& subject, int self,
                                        const std::map<int, Status>& departed);

}  // namespace gradsync::detail
