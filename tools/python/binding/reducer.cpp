#include <gradsync/reducer.hpp>

#include "comm/device/host/stream_copy.hpp"
#include "tools/python/binding/dlpack.hpp"

namespace gradsync::python {

template <>
struct Convert<Parameter> {
  static Parameter from(PyObject* object) {
    Parameter parameter;
    read(object, "name", parameter.name);
    read(object, "shape", parameter.shape);
    read(object, "dtype", parameter.dtype);
    read(object, "hooks", parameter.hooks);
    read(object, "gradient", parameter.gradient);
    read(object, "sparse_rows", parameter.sparse_rows);
    return parameter;
  }
};

/// In Python a bucket is a list of parameter ids.
template <>
struct Convert<Bucket> {
  static Bucket from(PyObject* object) { return {Convert<std::vector<ParameterId>>::from(object)}; }
  static Ref to(Bucket bucket) { return to_python(std::move(bucket.parameters)); }
};

template <>
struct Convert<BucketTiming> {
  static Ref to(const BucketTiming& b) {
    return to_python(std::tuple(b.size_bytes, b.wire_bytes, b.ready_us, b.launched_us, b.started_us, b.done_us));
  }
};

namespace {

/// Python receives a buffer of the library's as its address and its count.
auto places_of(const std::vector<Buffer>& buffers) {
  std::vector<std::tuple<Gradient, std::size_t>> places;
  places.reserve(buffers.size());
  for (const Buffer& buffer : buffers) places.emplace_back(Gradient{buffer.data}, buffer.count);
  return places;
}

/// `call` returns None, or else a description of what the user's hook has raised.
auto hook_that_calls(Callback call) {
  return [call = std::move(call)](const GradBucket& bucket, const ProcessGroup& group) {
    if (const auto raised = call(bucket.index, bucket.parameters, places_of(bucket.gradients),
                                 places_of(bucket.buffers), Gradient{bucket.stream.handle()}, group))
      throw Error(*raised);
  };
}

/// None stands for a parameter that is left out.
std::vector<Buffer> gathered_buffers(const std::vector<std::optional<Buffer>>& given, std::optional<int> device) {
  const Buffer skipped{.device = device ? Device::cuda(*device) : Device::host()};
  std::vector<Buffer> buffers;
  buffers.reserve(given.size());
  for (const auto& buffer : given) buffers.push_back(buffer.value_or(skipped));
  return buffers;
}

}  // namespace

template <>
struct Convert<ReducerOptions> {
  static ReducerOptions from(PyObject* object) {
    ReducerOptions options;
    std::optional<std::vector<Bucket>> plan;
    std::optional<Callback> hook;
    read(object, "storage", options.storage);
    read(object, "find_unused_parameters", options.find_unused_parameters);
    read(object, "send_unused_contents", options.send_unused_contents);
    read(object, "op", options.op);
    read(object, "deterministic", options.deterministic);
    read(object, "overlap", options.overlap);
    read(object, "copy_back", options.copy_back);
    read(object, "small_last_bucket", options.small_last_bucket);
    read(object, "first_bucket_bytes", options.first_bucket_bytes);
    read(object, "bucket_bytes", options.bucket_bytes);
    read(object, "plan", plan);
    read(object, "record_timings", options.record_timings);
    read(object, "step_agreement", options.step_agreement);
    read(object, "sharded", options.sharded);
    read(object, "wire_dtype", options.wire_dtype);
    read(object, "compute_norm", options.compute_norm);
    read(object, "trace_folder", options.trace_folder);
    read(object, "plan_file", options.plan_file);
    read(object, "shard_rule", options.shard_rule);
    read(object, "bucket_results", options.bucket_results);
    read(object, "comm_hook_name", options.comm_hook.name);
    read(object, "comm_hook", hook);
    if (hook) options.comm_hook.reduce = hook_that_calls(*hook);
    if (plan) options.plan = Plan{std::move(*plan)};
    return options;
  }
};

std::vector<PyMethodDef> reducer_functions() {
  using ReducerHandle = const Handle<Reducer>&;
  using StepHandle = const Handle<Step>&;
  using MaybeStream = std::optional<Stream>;
  return {
      define("element_shard",
             [](std::size_t count, int world_size, int rank) {
               const Shard shard = element_shard(count, world_size, rank);
               return std::tuple(shard.begin, shard.count);
             }),
      define("parameter_owners", [](const std::vector<Parameter>& parameters,
                                    int world_size) { return parameter_owners(parameters, world_size); }),
      define("reducer", [](const Handle<ProcessGroup>& group, const std::vector<Parameter>& parameters,
                           const ReducerOptions& options) { return Reducer(*group, parameters, options); }),
      define("gradient", [](ReducerHandle reducer, ParameterId id) { return reducer->gradient(id); }),
      define("arena", [](ReducerHandle reducer) { return reducer->arena(); }),
      define("sparse_arena", [](ReducerHandle reducer, ParameterId id) { return reducer->sparse_arena(id); }),
      define("norm_buffer", [](ReducerHandle reducer) { return reducer->norm_buffer(); }),
      define("skip_flag", [](ReducerHandle reducer) { return reducer->skip_flag(); }),
      define("shard",
             [](ReducerHandle reducer, ParameterId id, std::optional<int> rank) {
               const Shard shard = reducer->shard(id, rank);
               return std::tuple(shard.begin, shard.count);
             }),
      define("plan", [](ReducerHandle reducer) { return reducer->plan().buckets; }),
      define("zero_gradients", [](ReducerHandle reducer, MaybeStream stream) { reducer->zero_gradients({stream}); }),
      define("begin", [](ReducerHandle reducer, bool sync, MaybeStream stream, std::optional<std::int64_t> step,
                         double weight) { reducer->begin({sync, stream, step, weight}); }),
      define("stream_copy",
             [](std::uintptr_t to, std::uintptr_t from, std::size_t size_bytes) {
               // NOLINTNEXTLINE(performance-no-int-to-ptr): these are the addresses of host tensors
               detail::host::stream_copy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size_bytes);
             }),
      define("mark_ready", [](ReducerHandle reducer, ParameterId id, std::optional<Gradient> gradient,
                              MaybeStream stream) { reducer->mark_ready(id, {gradient, stream}); }),
      define("mark_all_ready",
             [](ReducerHandle reducer, const std::vector<ParameterId>& ids, MaybeStream stream) {
               for (const ParameterId id : ids) reducer->mark_ready(id, {.stream = stream});
             }),
      define("mark_rows_ready",
             [](ReducerHandle reducer, ParameterId id, Buffer indices, Buffer values, MaybeStream stream) {
               reducer->mark_ready(id, {.stream = stream, .rows = SparseRows{indices, values}});
             }),
      define("next_bucket",
             [](ReducerHandle reducer, MaybeStream stream) {
               ReducedBucket bucket = reducer->next_bucket({stream}).value_or(ReducedBucket());
               return std::tuple(std::move(bucket.parameters), std::move(bucket.gradients));
             }),
      define("mark_unused", [](ReducerHandle reducer, ParameterId id) { reducer->mark_unused(id); }),
      define("finish", [](ReducerHandle reducer, MaybeStream stream) { return reducer->finish({stream}); }),
      define("abandon", [](ReducerHandle reducer, MaybeStream stream) { return reducer->abandon({stream}); }),
      define("join", [](ReducerHandle reducer, MaybeStream stream) { return reducer->join({stream}); }),
      define("cancel", [](ReducerHandle reducer) { reducer->cancel(); }),
      define("allgather_shards",
             [](ReducerHandle reducer, const std::vector<std::optional<Buffer>>& given, std::optional<int> device,
                MaybeStream stream) { return reducer->allgather_shards(gathered_buffers(given, device), {stream}); }),
      define("allgather_in_forward_order",
             [](ReducerHandle reducer, const std::vector<std::optional<Buffer>>& given, std::optional<int> device,
                MaybeStream stream) {
               return reducer->allgather_in_forward_order(gathered_buffers(given, device), {stream});
             }),
      define("step_outcome",
             [](StepHandle step) { return std::tuple(step->reduced(), step->number(), step->total_weight()); }),
      define("step_collectives", [](StepHandle step) { return step->collectives(); }),
      define("step_used", [](StepHandle step, ParameterId id) { return step->used(id); }),
      define("step_gradient", [](StepHandle step, ParameterId id) { return step->gradient(id); }),
      define("step_rows",
             [](StepHandle step, ParameterId id) {
               const SparseRows rows = step->rows(id);
               return std::tuple(Gradient{rows.indices.data}, Gradient{rows.values.data}, rows.indices.count);
             }),
      define("step_synchronize", [](StepHandle step) { step->synchronize(); }),
      define("step_norm",
             [](StepHandle step) {
               const GradientNorm norm = step->norm();
               return std::tuple(norm.value, norm.finite);
             }),
      define("step_statistics", [](StepHandle step) {
        const StepStatistics s = step->statistics();
        return std::tuple(s.backward_us, s.exposed_us, s.communication_us, s.gradient_bytes, s.wire_bytes, s.buckets,
                          s.sparse_bytes);
      })};
}

}  // namespace gradsync::python
