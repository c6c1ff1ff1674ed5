// The C API of `Reducer` and `Step`.
#include <gradsync/reducer.hpp>

#include "reducer/c_api/boundary.hpp"
#include "reducer/c_api/reducer_handle.hpp"

namespace gradsync::detail::c_api {
namespace {

std::optional<Gradient> gradient_from(const gradsync_buffer& from_caller, Device device) {
  if (from_caller.data == nullptr && from_caller.count == 0 && from_caller.dtype == 0) return std::nullopt;
  const Buffer buffer = buffer_from(from_caller, device);
  return Gradient{buffer.data, buffer.count, buffer.dtype, buffer.device};
}

template <class Elements>
gradsync_buffer to_c(const Elements& elements) {
  return {elements.data, elements.count, GRADSYNC_F64 + static_cast<std::int32_t>(elements.dtype),
          GRADSYNC_GROUP_MEMORY};
}

std::vector<gradsync_buffer> to_c(const std::vector<Buffer>& buffers) {
  std::vector<gradsync_buffer> converted(buffers.size());
  std::ranges::transform(buffers, converted.begin(), to_c<Buffer>);
  return converted;
}

std::optional<SparseRows> rows_from(const gradsync_sparse_rows* from_caller, Device device) {
  if (from_caller == nullptr) return std::nullopt;
  if (from_caller->indices.count == 0 && from_caller->values.count == 0) return SparseRows();
  return SparseRows{buffer_from(from_caller->indices, device), buffer_from(from_caller->values, device)};
}

CommHook comm_hook_from(const gradsync_reducer_options& options) {
  CommHook hook{text_or_empty(options.comm_hook_name)};
  if (options.comm_hook == nullptr) return hook;
  hook.reduce = [call = options.comm_hook, context = options.comm_hook_context](const GradBucket& bucket,
                                                                                const ProcessGroup& group) {
    const std::vector<gradsync_buffer> gradients = to_c(bucket.gradients);
    const std::vector<gradsync_buffer> buffers = to_c(bucket.buffers);
    const gradsync_grad_bucket given{sizeof(given),    bucket.index,          bucket.parameters.data(),
                                     gradients.data(), gradients.size(),      buffers.data(),
                                     buffers.size(),   bucket.stream.handle()};
    gradsync_group handle{group};
    const std::string earlier_error = gradsync_error_message();
    if (const gradsync_status status = call(context, &given, &handle); status != GRADSYNC_OK) {
      const std::string error = gradsync_error_message();
      throw Error(fmt::format("it returned the status {}{}", static_cast<int>(status),
                              error == earlier_error ? "" : " after this error: " + error));
    }
  };
  return hook;
}

// The caller's structs may come from another release's header, so the first one's `size` gives the array's stride.
std::vector<Parameter> parameters_from(const gradsync_parameter* first, std::size_t count, Device device) {
  std::vector<Parameter> parameters;
  const std::size_t stride = count == 0 ? 0 : checked_size(&non_null(first, "parameters"), "parameters[0]");
  for (std::size_t id = 0; id < count; ++id) {
    try {
      const auto* element =
          reinterpret_cast<const gradsync_parameter*>(reinterpret_cast<const char*>(first) + (id * stride));
      const auto from_caller = read_sized(element, "the parameter");
      if (from_caller.size != stride) reject("its `size` differs from the first one's");
      const auto shape = non_null(from_caller.shape, from_caller.dimensions, "shape");
      parameters.push_back({text_or_empty(from_caller.name),
                            {shape.begin(), shape.end()},
                            dtype_from(from_caller.dtype),
                            from_caller.hooks == 0 ? 1 : from_caller.hooks,
                            gradient_from(from_caller.gradient, device),
                            from_caller.sparse_rows});
    } catch (const UsageError& error) {
      reject("parameters[{}]: {}", id, error.what());
    }
  }
  return parameters;
}

Plan plan_from(const gradsync_reducer_options& options, std::size_t parameter_count) {
  Plan plan;
  auto rest = non_null(options.plan_order, parameter_count, "plan_order");
  for (const std::size_t size : non_null(options.plan_bucket_sizes, options.plan_bucket_count, "plan_bucket_sizes")) {
    if (size > rest.size()) reject("`plan_bucket_sizes` add up to more than the {} parameters", parameter_count);
    plan.buckets.push_back({{rest.begin(), rest.first(size).end()}});
    rest = rest.subspan(size);
  }
  return plan;
}

ReducerOptions reducer_options_from(const gradsync_reducer_options* from_caller, std::size_t parameter_count) {
  const auto c = read_sized(from_caller, "options");
  ReducerOptions options{
      .storage = enum_from(c.storage, GRADSYNC_VIEWS, Storage::staged, "storage"),
      .find_unused_parameters = c.find_unused_parameters,
      .send_unused_contents = c.send_unused_contents,
      .op = op_from(c.op, ReduceOp::mean),
      .deterministic = c.deterministic,
      .overlap = !c.no_overlap,
      .copy_back = !c.no_copy_back,
      .record_timings = c.record_timings,
      .step_agreement = c.step_agreement,
      .sharded = c.sharded,
      .compute_norm = c.compute_norm,
      .trace_folder = text_or_empty(c.trace_folder),
      .plan_file = text_or_empty(c.plan_file),
      .shard_rule = enum_from(c.shard_rule, GRADSYNC_ELEMENTS, ShardRule::whole_parameters, "shard_rule"),
      .bucket_results = c.bucket_results,
      .comm_hook = comm_hook_from(c),
      .small_last_bucket = !c.no_small_last_bucket};
  if (c.first_bucket_bytes != 0) options.first_bucket_bytes = c.first_bucket_bytes;
  if (c.bucket_bytes != 0) options.bucket_bytes = c.bucket_bytes;
  if (c.wire_dtype != 0) options.wire_dtype = dtype_from(c.wire_dtype, "wire_dtype");
  if (c.plan_order != nullptr || c.plan_bucket_count != 0) options.plan = plan_from(c, parameter_count);
  return options;
}

template <class Call>
gradsync_status with_reducer(gradsync_reducer* reducer, Call call) {
  return guarded([&] { call(non_null(reducer, "reducer")); });
}

}  // namespace
}  // namespace gradsync::detail::c_api

using namespace gradsync::detail::c_api;
using gradsync::Stream;

gradsync_status gradsync_element_shard(size_t elements, int world_size, int rank, size_t* begin, size_t* count) {
  return guarded([&] {
    const gradsync::Shard shard = gradsync::element_shard(elements, world_size, rank);
    std::tie(non_null(begin, "begin"), non_null(count, "count")) = std::pair(shard.begin, shard.count);
  });
}

gradsync_status gradsync_parameter_owners(const gradsync_parameter* parameters, size_t count, int world_size,
                                          int* owners) {
  return guarded([&] {
    std::ranges::copy(gradsync::parameter_owners(parameters_from(parameters, count, {}), world_size),
                      non_null(owners, count, "owners").begin());
  });
}

gradsync_status gradsync_reducer_create(gradsync_group* group, const gradsync_parameter* parameters, size_t count,
                                        const gradsync_reducer_options* options, gradsync_reducer** reducer) {
  return guarded([&] {
    gradsync_reducer*& handle = non_null(reducer, "reducer");
    const gradsync::ProcessGroup& ranks = non_null(group, "group").group;
    handle = new gradsync_reducer{
        {ranks, parameters_from(parameters, count, ranks.device()), reducer_options_from(options, count)},
        ranks.device()};
  });
}

void gradsync_reducer_destroy(gradsync_reducer* reducer) { delete reducer; }

gradsync_status gradsync_reducer_gradient(gradsync_reducer* reducer, size_t id, gradsync_buffer* gradient) {
  return with_reducer(reducer, [&](auto& self) { non_null(gradient, "gradient") = to_c(self.reducer.gradient(id)); });
}

gradsync_status gradsync_reducer_shard(gradsync_reducer* reducer, size_t id, int rank, size_t* begin, size_t* count) {
  return with_reducer(reducer, [&](auto& self) {
    const gradsync::Shard shard = self.reducer.shard(id, rank == -1 ? std::nullopt : std::optional(rank));
    std::tie(non_null(begin, "begin"), non_null(count, "count")) = std::pair(shard.begin, shard.count);
  });
}

gradsync_status gradsync_reducer_norm_buffer(gradsync_reducer* reducer, gradsync_buffer* norm) {
  return with_reducer(
      reducer, [&](auto& self) { non_null(norm, "norm") = to_c(self.reducer.norm_buffer().as(gradsync::DType::f64)); });
}

gradsync_status gradsync_reducer_skip_flag(gradsync_reducer* reducer, gradsync_buffer* flag) {
  return with_reducer(
      reducer, [&](auto& self) { non_null(flag, "flag") = to_c(self.reducer.skip_flag().as(gradsync::DType::f32)); });
}

gradsync_status gradsync_reducer_plan(gradsync_reducer* reducer, size_t* order, size_t* bucket_sizes,
                                      size_t* bucket_count) {
  return with_reducer(reducer, [&](auto& self) {
    const gradsync::Plan plan = self.reducer.plan();
    size_t* next_id = non_null(order, plan.buckets.size(), "order").data();
    size_t* next_size = non_null(bucket_sizes, plan.buckets.size(), "bucket_sizes").data();
    non_null(bucket_count, "bucket_count") = plan.buckets.size();
    for (const gradsync::Bucket& bucket : plan.buckets) {
      next_id = std::ranges::copy(bucket.parameters, next_id).out;
      *next_size++ = bucket.parameters.size();
    }
  });
}

gradsync_status gradsync_zero_gradients(gradsync_reducer* reducer, void* stream) {
  return with_reducer(reducer, [&](auto& self) { self.reducer.zero_gradients({Stream(stream)}); });
}

gradsync_status gradsync_begin(gradsync_reducer* reducer, const gradsync_pass_options* options) {
  return with_reducer(reducer, [&](auto& self) {
    const auto pass = read_sized(options, "options");
    if ((pass.step != 0 && !pass.has_step) || (pass.weight != 0 && !pass.has_weight)) {
      gradsync::detail::reject("gradsync_begin: a `step` needs `has_step`, and a `weight` needs `has_weight`");
    }
    self.reducer.begin({!pass.no_sync, Stream(pass.stream), pass.has_step ? std::optional(pass.step) : std::nullopt,
                        pass.has_weight ? pass.weight : 1});
    self.pass_stream = pass.stream;
  });
}

gradsync_status gradsync_mark_ready(gradsync_reducer* reducer, size_t id, const gradsync_hook_options* options) {
  return with_reducer(reducer, [&](auto& self) {
    if (options == nullptr) return self.reducer.mark_ready(id);
    const auto hook = read_sized(options, "options");
    self.reducer.mark_ready(id, {gradient_from(hook.gradient, self.device), self.stream_for(hook.stream).stream,
                                 rows_from(hook.rows, self.device)});
  });
}

gradsync_status gradsync_mark_unused(gradsync_reducer* reducer, size_t id) {
  return with_reducer(reducer, [&](auto& self) { self.reducer.mark_unused(id); });
}

gradsync_status gradsync_next_bucket(gradsync_reducer* reducer, void* stream, size_t* ids, gradsync_buffer* gradients,
                                     size_t* count) {
  return with_reducer(reducer, [&](auto& self) {
    size_t* first_id = &non_null(ids, "ids");
    size_t& taken = non_null(count, "count");
    const auto bucket = self.reducer.next_bucket(self.stream_for(stream)).value_or(gradsync::ReducedBucket());
    taken = bucket.parameters.size();
    std::ranges::copy(bucket.parameters, first_id);
    if (gradients != nullptr) std::ranges::transform(bucket.gradients, gradients, to_c<gradsync::Gradient>);
  });
}

gradsync_status gradsync_finish(gradsync_reducer* reducer, void* stream) {
  return with_reducer(reducer, [&](auto& self) { self.save_step(self.reducer.finish(self.stream_for(stream))); });
}

gradsync_status gradsync_abandon(gradsync_reducer* reducer, void* stream) {
  return with_reducer(reducer, [&](auto& self) { self.save_step(self.reducer.abandon(self.stream_for(stream))); });
}

gradsync_status gradsync_cancel(gradsync_reducer* reducer) {
  return with_reducer(reducer, [&](auto& self) { self.reducer.cancel(); });
}

gradsync_status gradsync_join(gradsync_reducer* reducer, void* stream, bool* took_part) {
  return with_reducer(reducer, [&](auto& self) {
    bool& answer = non_null(took_part, "took_part");
    const auto step = self.reducer.join({Stream(stream)});
    self.save_step(step);
    answer = step.has_value();
  });
}

gradsync_status gradsync_allgather_shards(gradsync_reducer* reducer, const gradsync_buffer* parameters, size_t count,
                                          void* stream, gradsync_work** work) {
  return with_reducer(reducer, [&](auto& self) {
    return_or_wait(work, stream, [&] {
      return self.reducer.allgather_shards(buffers_from(parameters, count, self.device), {Stream(stream)});
    });
  });
}

gradsync_status gradsync_allgather_in_forward_order(gradsync_reducer* reducer, const gradsync_buffer* parameters,
                                                    size_t count, void* stream, gradsync_work** works) {
  return with_reducer(reducer, [&](auto& self) {
    const auto handles = non_null(works, count, "works");
    const auto issued =
        self.reducer.allgather_in_forward_order(buffers_from(parameters, count, self.device), {Stream(stream)});
    std::ranges::transform(issued, handles.begin(), [](const gradsync::Work& work) { return new gradsync_work{work}; });
  });
}

gradsync_status gradsync_step_outcome(gradsync_reducer* reducer, gradsync_outcome* outcome) {
  return with_reducer(reducer, [&](auto& self) {
    const gradsync::Step step = self.step();
    write_sized<gradsync_outcome>({0, step.number(), step.total_weight(), step.collectives(), step.reduced(), {}},
                                  outcome, "outcome");
  });
}

gradsync_status gradsync_step_used(gradsync_reducer* reducer, size_t id, bool* used) {
  return with_reducer(reducer, [&](auto& self) { non_null(used, "used") = self.step().used(id); });
}

gradsync_status gradsync_step_gradient(gradsync_reducer* reducer, size_t id, gradsync_buffer* gradient) {
  return with_reducer(reducer, [&](auto& self) { non_null(gradient, "gradient") = to_c(self.step().gradient(id)); });
}

gradsync_status gradsync_step_rows(gradsync_reducer* reducer, size_t id, gradsync_sparse_rows* rows) {
  return with_reducer(reducer, [&](auto& self) {
    const gradsync::SparseRows result = self.step().rows(id);
    non_null(rows, "rows") = {to_c(result.indices), to_c(result.values)};
  });
}

gradsync_status gradsync_step_norm(gradsync_reducer* reducer, double* norm, bool* finite) {
  return with_reducer(reducer, [&](auto& self) {
    const gradsync::GradientNorm found = self.step().norm();
    std::tie(non_null(norm, "norm"), non_null(finite, "finite")) = std::pair(found.value, found.finite);
  });
}

gradsync_status gradsync_step_synchronize(gradsync_reducer* reducer) {
  return with_reducer(reducer, [&](auto& self) { self.step().synchronize(); });
}

gradsync_status gradsync_step_statistics(gradsync_reducer* reducer, gradsync_statistics* statistics) {
  return with_reducer(reducer, [&](auto& self) {
    const gradsync::StepStatistics all = self.step().statistics();
    write_sized<gradsync_statistics>({0, all.backward_us, all.exposed_us, all.communication_us, all.gradient_bytes,
                                      all.wire_bytes, all.buckets.size(), all.sparse_bytes},
                                     statistics, "statistics");
  });
}

gradsync_status gradsync_step_bucket_timing(gradsync_reducer* reducer, size_t bucket, gradsync_bucket_timing* timing) {
  return with_reducer(reducer, [&](auto& self) {
    const auto all = self.step().timings();
    if (bucket >= all.size()) gradsync::detail::reject("there is no bucket {}, only {} in all", bucket, all.size());
    const gradsync::BucketTiming& one = all[bucket];
    write_sized<gradsync_bucket_timing>(
        {0, one.size_bytes, one.wire_bytes, one.ready_us, one.launched_us, one.started_us, one.done_us}, timing,
        "timing");
  });
}
