#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// Makes a Reducer's first plan, and one more from the order of rank 0's hooks. That order is sent at the end of a step
/// and read only when next needed, so that the host does not wait for a device.
class BucketRebuilder {
 public:
  /// Collective. The table and the options must outlive it.
  BucketRebuilder(Backend& backend, const ParameterTable& table, const ReducerOptions& options);

  [[nodiscard]] Plan first_plan() const;
  /// Call at the end of every step. If rank 0 did not play a `whole_pass`, the next step's order is taken instead.
  /// Returns 0 if nothing was sent.
  Ticket broadcast_order(std::span<const ParameterId> order, bool whole_pass, std::int64_t step);
  [[nodiscard]] bool is_final() const { return state_ == State::final; }
  /// Whether `take_new_plan` would wait for the order.
  [[nodiscard]] bool awaits_order() const { return state_ == State::order_in_flight; }
  /// The second plan, once.
  std::optional<Plan> take_new_plan();

 private:
  enum class State : std::uint8_t { recording, order_in_flight, final };

  [[nodiscard]] Plan plan_for(std::span<const ParameterId> seen) const;

  const Context& context_;
  const ParameterTable& table_;
  const ReducerOptions& options_;
  State state_;
  /// Whether the order counts, then the order, filled up with -1.
  HostExchange exchange_;
};

}  // namespace gradsync::detail
