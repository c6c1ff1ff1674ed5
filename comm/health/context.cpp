#include "comm/health/context.hpp"

#include <cstdlib>

namespace gradsync::detail {

Context Context::make(int rank, int size, Device device, Timeout timeout, Diagnostics diagnostics) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return std::string(value == nullptr ? "" : value);
  };
  const std::string check = variable("GRADSYNC_CHECK_OPERATIONS");
  if (!check.empty() && check != "0") diagnostics.check_operations = true;
  if (diagnostics.flight_record_folder.empty()) diagnostics.flight_record_folder = variable("GRADSYNC_FLIGHT_RECORDS");
  return {rank, size, device, checked_timeout(timeout), std::move(diagnostics)};
}

Context Context::for_split(int part_rank, int part_size) const {
  auto own = std::make_shared<Failure>(" [ranks as numbered in a split group]", failure->extensions());
  return {part_rank, part_size, device, timeout, diagnostics, std::move(own), FlightRecorder::make(recorder.get())};
}

Context Context::for_new_communicator() const {
  Context copy = *this;
  copy.comm_id = recorder->open_communicator();
  // A Reducer needs no check of each operation: the ranks compared its parameters and options when they made it.
  copy.diagnostics.check_operations = false;
  return copy;
}

}  // namespace gradsync::detail
