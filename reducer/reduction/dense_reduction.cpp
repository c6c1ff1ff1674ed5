#include "reducer/reduction/dense_reduction.hpp"

namespace gradsync::detail {

BucketAllreduce::BucketAllreduce(Backend& backend, const GradientStore& gradients, const ReducerOptions& options,
                                 const Bucket& bucket, std::size_t index)
    : backend_(backend),
      gradients_(gradients),
      options_(options),
      members_(bucket.parameters),
      operation_{.label = {"bucket", static_cast<std::int64_t>(index)},
                 .device = backend.context().device,
                 .dtype = gradients.home(members_[0]).dtype,
                 .outputs = gradients.ranges(members_),
                 .arithmetic = arithmetic(options, gradients.home(members_[0]).dtype),
                 .loads_everything = options.storage == Storage::staged,
                 .timing = options.record_timings ? std::make_shared<Timing>() : nullptr} {
  operation_.until_token = backend.shares_order();
  // How many there are changes with what a step leaves unused.
  operation_.loads.reserve(members_.size());
  if (!options.sharded) return;
  // Each gradient is cut into shards by itself, so that no plan changes who owns what.
  operation_.outputs.clear();
  for (const ParameterId id : members_) operation_.outputs.push_back(as_buffer(gradients.home(id)));
}

Arithmetic BucketAllreduce::arithmetic(const ReducerOptions& options, DType dtype) {
  const DType wire = options.wire_dtype.value_or(dtype);
  const bool applies = dtype != DType::f64 && size_of(wire) != size_of(dtype);
  return {options.op, 1, options.deterministic, applies ? std::optional(wire) : std::nullopt};
}

BucketTiming BucketAllreduce::sizes() const {
  std::size_t count = 0;
  for (const ParameterId id : members_) count += gradients_.home(id).count;
  const DType dtype = operation_.dtype;
  // What is summed in rank order, or by MPI, is widened only on arrival.
  const bool widened_late = dtype != DType::f32 && (options_.deterministic || backend_.reduces_host_memory());
  const bool widened_anyway = dtype == DType::f16 && backend_.context().size > 1;
  const DType wire = widened_anyway ? DType::f32 : operation_.arithmetic.wire.value_or(dtype);
  return {.size_bytes = count * size_of(dtype), .wire_bytes = count * size_of(widened_late ? dtype : wire)};
}

void BucketAllreduce::describe(const Window& window, const Contribution& contribution) {
  const Context& context = backend_.context();
  const bool alone = context.size == 1 && contribution.own_weight == 1;
  const Kind reduction = options_.sharded ? Kind::reduce_shards : Kind::allreduce;
  operation_.kind = alone ? Kind::local : reduction;
  operation_.weights = contribution.weights;
  operation_.loads.clear();
  operation_.stores.clear();
  for (const ParameterId id : members_) {
    const Gradient& home = gradients_.home(id);
    const bool staged = options_.storage == Storage::staged && window.used(id) && !contribution.abandoned &&
                        !(alone && options_.copy_back);
    if (!contribution.counts() || !(window.used(id) || options_.send_unused_contents)) {
      operation_.loads.push_back({nullptr, home.data, home.count});
    } else if (staged) {
      operation_.loads.push_back({window.given(id), home.data, home.count});
    }
    if (!operation_.loads_everything) continue;
    const Shard shard =
        staged && options_.copy_back ? shard_of(home.count, options_, context.size, context.rank) : Shard();
    const Buffer given{window.given(id), home.count, home.dtype};
    operation_.stores.push_back(
        {part_of(as_buffer(home), shard.begin, 0).data, part_of(given, shard.begin, 0).data, shard.count});
  }
}

const Operation& BucketAllreduce::sample(const Window& window, const double* weights) {
  describe(window, {.weights = weights, .abandoned = true});
  return operation_;
}

Ticket BucketAllreduce::launch(const Window& window, const Contribution& contribution, std::int64_t step,
                               bool captured) {
  describe(window, contribution);
  operation_.captured = captured;
  operation_.label.step = step;
  if (operation_.kind == Kind::local && operation_.loads.empty() && !operation_.timing) return 0;
  return backend_.submit(operation_);
}

}  // namespace gradsync::detail
