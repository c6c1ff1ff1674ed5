#include "reducer/buckets/bucket_rebuilder.hpp"

#include <algorithm>

#include "reducer/buckets/bucketing.hpp"

namespace gradsync::detail {

BucketRebuilder::BucketRebuilder(Backend& backend, const ParameterTable& table, const ReducerOptions& options)
    : context_(backend.context()),
      table_(table),
      options_(options),
      state_(options.plan ? State::final : State::recording),
      exchange_(backend, 1 + table.size(), DType::i64) {}

Plan BucketRebuilder::plan_for(std::span<const ParameterId> seen) const {
  return make_plan(table_, complete_order(seen, table_.size()), {options_.first_bucket_bytes, options_.bucket_bytes});
}

Plan BucketRebuilder::first_plan() const { return options_.plan ? *options_.plan : plan_for({}); }

Ticket BucketRebuilder::broadcast_order(std::span<const ParameterId> order, bool whole_pass, std::int64_t step) {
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

std::optional<Plan> BucketRebuilder::take_new_plan() {
  if (state_ != State::order_in_flight) return std::nullopt;
  const auto values = exchange_.values<std::int64_t>();
  state_ = values[0] == 1 ? State::final : State::recording;
  if (state_ == State::recording) return std::nullopt;
  return plan_for(std::vector<ParameterId>(values.begin() + 1, std::ranges::find(values, -1)));
}

}  // namespace gradsync::detail
