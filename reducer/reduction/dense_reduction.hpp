#pragma once

#include "reducer/buckets/options.hpp"
#include "reducer/reduction/bucket_reduction.hpp"

namespace gradsync::detail {

/// Reduces each bucket by one allreduce of its gradient buffers or, with `sharded`, by one reduce-scatter.
class DenseReduction final : public BucketReduction {
 public:
  DenseReduction(Backend& backend, const GradientStore& store, const ReducerOptions& options)
      : backend_(backend), store_(store), options_(options) {}

  void set_plan(const Plan& plan) override {
    buckets_.clear();
    for (const Bucket& bucket : plan.buckets) buckets_.push_back(describe_bucket(bucket.parameters));
  }

  Ticket launch(const BucketLaunch& bucket) override {
    const Operation& operation = fill_in(bucket);
    if (operation.is<op::Compute>() && bucket.copies.loads.empty() && !bucket.timing) return 0;
    return backend_.submit(operation);
  }

  std::vector<const Operation*> sample(const BucketLaunch& bucket) override { return {&fill_in(bucket)}; }

  [[nodiscard]] std::size_t wire_bytes(std::size_t index) const override { return buckets_[index].wire_bytes; }

 private:
  struct BucketOperations {
    Operation collective;
    /// A single rank with weight 1 has nothing to reduce, so it submits this instead, which only does the copies.
    Operation copies_only;
    std::size_t wire_bytes = 0;
  };

  [[nodiscard]] BucketOperations describe_bucket(std::span<const ParameterId> members) const {
    const Context& context = backend_.context();
    const Capabilities& capabilities = backend_.capabilities();
    op::Reduction reduction{.dtype = store_.buffer_of(members[0]).dtype, .arithmetic = arithmetic_of(options_)};
    for (const ParameterId id : members) reduction.buffers.push_back(as_buffer(store_.buffer_of(id)));
    const DType wire = reduction.arithmetic.wire_type(reduction.dtype, capabilities.summation);
    BucketOperations bucket{.collective = {.device = context.device, .until_token = capabilities.needs_step_token},
                            .copies_only = {.device = context.device, .body = op::Compute{reduction.dtype}},
                            .wire_bytes = total_count(reduction.buffers) * size_of(wire)};
    if (options_.sharded) {
      // Each gradient is sharded separately, so the bucket plan never changes which rank owns an element.
      op::ReduceScatter scatter{reduction, store_.shards().partition_of(members), {}, true};
      for (const ParameterId id : members) {
        scatter.outputs.push_back(
            part_of(as_buffer(store_.buffer_of(id)), store_.shards().in_charge(id, context.rank)));
      }
      bucket.collective.body = std::move(scatter);
    } else {
      reduction.buffers = store_.ranges(members);
      bucket.collective.body = op::Allreduce{reduction};
    }
    // The number of loads changes with what a step leaves unused, and a steady step must allocate nothing.
    for (Operation* operation : {&bucket.collective, &bucket.copies_only})
      operation->copies()->loads.reserve(members.size());
    return bucket;
  }

  const Operation& fill_in(const BucketLaunch& launch) {
    BucketOperations& bucket = buckets_[launch.index];
    Operation& operation =
        backend_.context().size == 1 && launch.own_weight == 1 ? bucket.copies_only : bucket.collective;
    *operation.copies() = launch.copies;
    if (op::Reduction* reduction = operation.reduction()) reduction->weights = launch.weights;
    launch.stamp(operation);
    return operation;
  }

  Backend& backend_;
  const GradientStore& store_;
  const ReducerOptions& options_;
  std::vector<BucketOperations> buckets_;
};

}  // namespace gradsync::detail
