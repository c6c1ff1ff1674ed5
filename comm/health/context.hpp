#pragma once

#include <cstdlib>
#include <memory>

#include "comm/base/log.hpp"
#include "comm/health/failure.hpp"
#include "comm/health/flight_recorder.hpp"

namespace gradsync::detail {

class Monitor;

/// The state that all parts of one group share. A Reducer has a copy with its own `comm_id`.
struct Context {
  /// Checks the timeout, and adds what the environment asks for to `diagnostics`.
  static Context make(int rank, int size, Device device, Timeout timeout, Diagnostics diagnostics) {
    const auto variable = [](const char* name) {
      const char* value = std::getenv(name);
      return std::string(value == nullptr ? "" : value);
    };
    const std::string check = variable("GRADSYNC_CHECK_OPERATIONS");
    if (!check.empty() && check != "0") diagnostics.check_operations = true;
    if (diagnostics.flight_record_folder.empty())
      diagnostics.flight_record_folder = variable("GRADSYNC_FLIGHT_RECORDS");
    return {rank, size, device, checked_timeout(timeout), std::move(diagnostics)};
  }

  [[nodiscard]] Context for_split(int part_rank, int part_size) const {
    auto own = std::make_shared<Failure>(" [ranks as numbered in a split group]", failure->extensions());
    return {part_rank, part_size, device, timeout, diagnostics, std::move(own), FlightRecorder::make(recorder.get())};
  }

  [[nodiscard]] Context for_new_communicator() const {
    Context copy = *this;
    copy.comm_id = recorder->open_communicator();
    // A Reducer needs no check of each operation: the ranks compared its parameters and options when they made it.
    copy.diagnostics.check_operations = false;
    return copy;
  }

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
