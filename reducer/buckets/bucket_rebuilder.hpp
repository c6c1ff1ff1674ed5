#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "comm/group/host_exchange.hpp"
#include "reducer/buckets/bucketing.hpp"
#include "reducer/buckets/parameter_table.hpp"

namespace gradsync::detail {

/// Makes a Reducer's first plan, and one more from the order of rank 0's hooks. That order is sent at the end of a step
/// and read only when next needed, so that the host does not wait for a device.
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
  /// Call at the end of every step. If rank 0 did not play a `whole_pass`, the next step's order is taken instead.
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
  /// The second plan, once.
  std::optional<Plan> take_new_plan() {
    if (state_ != State::order_in_flight) return std::nullopt;
    const auto values = exchange_.values<std::int64_t>();
    state_ = values[0] == 1 ? State::final : State::recording;
    if (state_ == State::recording) return std::nullopt;
    return plan_for(std::vector<ParameterId>(values.begin() + 1, std::ranges::find(values, -1)));
  }

 private:
  enum class State : std::uint8_t { recording, order_in_flight, final };

  [[nodiscard]] Plan plan_for(std::span<const ParameterId> seen) const {
    return make_plan(table_, complete_order(seen, table_.size()), {options_.first_bucket_bytes, options_.bucket_bytes});
  }

  const Context& context_;
  const ParameterTable& table_;
  const ReducerOptions& options_;
  State state_;
  /// Whether the order counts, then the order, filled up with -1.
  HostExchange exchange_;
};

}  // namespace gradsync::detail
