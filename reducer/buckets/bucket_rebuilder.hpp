#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// Rebuilds the buckets once, as DDP does. The first plan uses reverse registration order, and the second the order in
/// which rank 0's hooks fired. That order is sent at the end of a step and read at the next, to avoid a host wait.
class BucketRebuilder {
 public:
  /// Collective. The table and the options must outlive it.
  BucketRebuilder(Backend& backend, const ParameterTable& table, const ReducerOptions& options)
      : context_(backend.context()),
        table_(table),
        options_(options),
        state_(options.plan ? State::final : State::recording),
        exchange_(backend, 1 + table.size(), DType::i64) {}

  [[nodiscard]] Plan first_plan() const { return options_.plan ? *options_.plan : plan_for({}); }
  /// Call this at the end of every step. If rank 0 did not run a `whole_pass`, the next step's order is used instead.
  /// Returns 0 if nothing was sent.
  Ticket broadcast_order(std::span<const ParameterId> order, bool whole_pass, std::int64_t step) {
    if (state_ != State::recording) return 0;
    const auto values = exchange_.values<std::int64_t>();
    std::ranges::fill(values, -1);
    if (context_.rank == 0 && whole_pass) {
      values[0] = 1;
      std::ranges::transform(order, values.begin() + 1, [](ParameterId id) { return static_cast<std::int64_t>(id); });
    }
    state_ = State::order_in_flight;
    return context_.size > 1 ? exchange_.reduce({.what = "replanning", .step = step}) : 0;
  }

  [[nodiscard]] bool is_final() const { return state_ == State::final; }
  /// Whether `take_new_plan` would wait for the order.
  [[nodiscard]] bool awaits_order() const { return state_ == State::order_in_flight; }
  /// Call this only if `awaits_order`. Returns the rebuilt plan, or nothing if rank 0 did not run a whole pass.
  std::optional<Plan> take_new_plan() {
    const auto values = exchange_.values<std::int64_t>();
    state_ = values[0] == 1 ? State::final : State::recording;
    if (state_ == State::recording) return std::nullopt;
    return plan_for(std::vector<ParameterId>(values.begin() + 1, std::ranges::find(values, -1)));
  }

 private:
  enum class State : std::uint8_t { recording, order_in_flight, final };

  [[nodiscard]] Plan plan_for(std::span<const ParameterId> seen) const {
    return make_plan(table_, complete_order(seen, table_.size()), BucketLimits::of(options_));
  }

  const Context& context_;
  const ParameterTable& table_;
  const ReducerOptions& options_;
  State state_;
  /// Element 0 is 1 if the order is valid. The parameter ids follow, padded with -1.
  HostExchange exchange_;
};

}  // namespace gradsync::detail
