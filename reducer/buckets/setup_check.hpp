#pragma once

#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// Returns a digest of all that the ranks must agree on.
std::uint64_t setup_digest(const ParameterTable& table, const ReducerOptions& options);

/// Checks that all ranks construct the same Reducer. They compare one hash, and exchange details only if it differs.
class SetupCheck {
 public:
  /// Collective. Fails the group on all ranks with the first difference in version, options, parameters or plan.
  SetupCheck(Backend& backend, const ParameterTable& table, const ReducerOptions& options);

  /// Returns when the last rank arrived, in microseconds since 1970. It is equal on all ranks, and names their traces.
  [[nodiscard]] std::int64_t created_at_us() const { return created_at_us_; }

 private:
  /// Kept until destruction, because freeing device memory synchronises the device.
  HostExchange digests_;
  std::int64_t created_at_us_;
};

}  // namespace gradsync::detail
