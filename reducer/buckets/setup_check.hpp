#pragma once

#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// The comparison that ranks make when they construct a Reducer, before anything that depends on their being alike.
class SetupCheck {
 public:
  /// Collective. Fails the group on all ranks with the first difference in version, options, parameters or plan.
  SetupCheck(Backend& backend, const ParameterTable& table, const ReducerOptions& options);

  /// When the last rank came, in microseconds since 1970. It is the same on all ranks, so it can name their files.
  [[nodiscard]] std::int64_t created_at_us() const { return created_at_us_; }

 private:
  /// Kept, because releasing device memory waits for the whole device.
  HostExchange digests_;
  std::int64_t created_at_us_;
};

}  // namespace gradsync::detail
