#include "reducer/reduction/hook_reduction.hpp"

#include "comm/base/reject.hpp"

namespace gradsync::detail {
namespace {

thread_local bool inside_hook = false;

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

}  // namespace

struct HookReduction::HookedBucket {
  GradBucket given;
  /// The gradients, as copies onto themselves.
  std::vector<Segment> in_place;
};

struct HookReduction::Caller {
  CommHook hook;
  ProcessGroup group;

  void call(GradBucket& bucket, Stream stream, const Label& label) const {
    const Context& context = Access::backend(group).context();
    const StreamGuard current(context.device, stream);
    bucket.stream = stream;
    inside_hook = true;
    try {
      hook.reduce(bucket, group);
    } catch (...) {
      const std::string cause =
          fmt::format("on rank {}, {:?} threw: {}", context.rank, hook.name, describe_current_exception());
      context.failure->record({label.failed(cause), {context.rank}});
    }
    inside_hook = false;
  }

  /// Calls the hook, and returns when its operations have ended, whether or not they have succeeded.
  void call_and_wait(GradBucket& bucket, Stream stream, const Label& label) const {
    Backend& backend = Access::backend(group);
    call(bucket, stream, label);
    try {
      backend.synchronize(backend.submit({.label = label}));
    } catch (const GroupError&) {
      backend.quiesce(Backend::Releasing::no);
      throw;
    }
  }
};

HookReduction::HookReduction(Backend& backend, const GradientStore& store, const ReducerOptions& options)
    : backend_(backend),
      store_(store),
      options_(options),
      waits_block_(backend.capabilities().reduces_host_memory),
      caller_(std::make_shared<Caller>(
          options.comm_hook,
          Access::group(waits_block_ ? backend.duplicate({"making a Reducer"}) : backend.shared_from_this()))) {}

void HookReduction::reject_inside_hook() {
  if (inside_hook) reject("a communication hook must not call its Reducer");
}

void HookReduction::set_plan(const Plan& plan) {
  buckets_.clear();
  for (const Bucket& bucket : plan.buckets) {
    const auto hooked = std::make_shared<HookedBucket>();
    hooked->given = {.index = buckets_.size(), .buffers = store_.ranges(bucket.parameters)};
    for (const ParameterId id : bucket.parameters) {
      const Buffer gradient = as_buffer(store_.buffer_of(id));
      if (gradient.count == 0) continue;
      hooked->given.parameters.push_back(id);
      hooked->given.gradients.push_back(gradient);
      hooked->in_place.push_back({gradient.data, gradient.data, gradient.count});
    }
    buckets_.push_back(hooked);
  }
}

op::Compute HookReduction::preparation(const BucketLaunch& bucket) const {
  const std::shared_ptr<HookedBucket>& hooked = buckets_[bucket.index];
  op::Compute compute{hooked->given.gradients[0].dtype, {.loads = bucket.copies.loads}};
  if (bucket.weights == nullptr) return compute;
  const Context& context = backend_.context();
  const bool averages = options_.op == ReduceOp::mean;
  compute.run = [hooked, dtype = compute.dtype, scale = averages ? context.size : 1,
                 weight = bucket.weights + context.rank, total = averages ? bucket.weights + context.size : nullptr](
                    LocalWork& work) { work.weigh(hooked->in_place, dtype, scale, weight, total); };
  return compute;
}

Ticket HookReduction::launch(const BucketLaunch& bucket) {
  const std::shared_ptr<HookedBucket>& hooked = buckets_[bucket.index];
  const Label label{"the hook of bucket", bucket.label.index, bucket.label.step};
  const auto submit = [&](op::Compute compute, bool first) {
    Operation operation{.device = backend_.context().device, .body = std::move(compute)};
    bucket.stamp(operation, first);
    operation.label = label;
    return backend_.submit(operation);
  };
  if (hooked->given.parameters.empty()) return submit({}, true);

  const bool prepares = !waits_block_ || !bucket.copies.loads.empty() || bucket.weights != nullptr;
  if (prepares) submit(preparation(bucket), true);
  op::Compute ending{hooked->given.gradients[0].dtype, {.stores = bucket.copies.stores}};
  if (waits_block_) {
    ending.run = [caller = caller_, hooked, label](LocalWork& work) {
      caller->call_and_wait(hooked->given, work.stream(), label);
    };
    ending.progress = [caller = caller_] { return Access::backend(caller->group).collectives(); };
  } else {
    const std::uint64_t before = backend_.collectives();
    caller_->call(hooked->given, backend_.local_work().stream(), label);
    user_collectives_ += backend_.collectives() - before;
  }
  return submit(std::move(ending), !prepares);
}

std::size_t HookReduction::wire_bytes(std::size_t index) const {
  std::size_t total_bytes = 0;
  for (const Buffer& gradient : buckets_[index]->given.gradients) total_bytes += size_bytes(gradient);
  return total_bytes;
}

}  // namespace gradsync::detail
