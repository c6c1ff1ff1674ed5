#pragma once

#include <memory>

#include "comm/base/log.hpp"
#include "comm/health/failure.hpp"
#include "comm/health/flight_recorder.hpp"

namespace gradsync::detail {

class Monitor;

/// The state that all parts of one group share. A Reducer has a copy with its own `comm_id`.
struct Context {
  /// Checks the timeout, and adds what the environment asks for to `diagnostics`.
  static Context make(int rank, int size, Device device, Timeout timeout, Diagnostics diagnostics);
  [[nodiscard]] Context for_split(int part_rank, int part_size) const;
  [[nodiscard]] Context for_new_communicator() const;

  [[nodiscard]] Wait wait(Label label) const { return {*failure, timeout, label}; }

  /// Runs `call`. Whatever it throws fails the group, and the group's first error is thrown in its place.
  template <class Call>
  auto or_fail(Call call) const {
    try {
      return call();
    } catch (...) {
      failure->record_current_exception(rank);
      failure->check();
      throw;
    }
  }

  int rank = 0;
  int size = 1;
  Device device{};
  Timeout timeout{};
  Diagnostics diagnostics{};
  std::shared_ptr<Failure> failure = std::make_shared<Failure>();
  std::shared_ptr<FlightRecorder> recorder = FlightRecorder::make();
  int comm_id = 0;
  /// The monitor is null until the rendezvous has set up the side channel.
  std::shared_ptr<Monitor> monitor{};
  Log log{rank, diagnostics};
};

}  // namespace gradsync::detail
