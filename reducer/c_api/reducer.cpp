// A Reducer and its steps, in C.
#include <gradsync/reducer.hpp>

#include <atomic>
#include <mutex>

#include "reducer/c_api/boundary.hpp"

struct gradsync_reducer {  // NOLINT(readability-identifier-naming): C's name
  gradsync::Reducer reducer;
  gradsync::Device device;
  std::atomic<void*> pass_stream = nullptr;
  std::mutex mutex{};
  std::optional<gradsync::Step> last_step{};

  void keep(const std::optional<gradsync::Step>& step) {
    const std::lock_guard lock(mutex);
    last_step = step;
  }
  gradsync::Step step() {
    // This rejects a forked child, in which the mutex may be held for good.
    std::ignore = reducer.skip_flag();
    const std::lock_guard lock(mutex);
    if (!last_step) gradsync::detail::reject("there is no step to ask about; call gradsync_finish first");
    return *last_step;
  }
  [[nodiscard]] gradsync::StreamOptions or_of_pass(void* stream) const {
    return {gradsync::Stream(stream != nullptr ? stream : pass_stream.load())};
  }
};

namespace gradsync::detail::c_api {
namespace {

std::optional<Gradient> gradient_from(const gradsync_buffer& theirs, Device device) {
  if (theirs.data == nullptr && theirs.count == 0 && theirs.dtype == 0) return std::nullopt;
  const Buffer buffer = buffer_from(theirs, device);
  return Gradient{buffer.data, buffer.count, buffer.dtype, buffer.device};
}

template <class Elements>
gradsync_buffer to_c(const Elements& elements) {
  return {elements.data, elements.count, GRADSYNC_F64 + static_cast<std::int32_t>(elements.dtype),
          GRADSYNC_GROUP_MEMORY};
}

// The caller's elements may be shorter or longer than ours, so the first one's `size` is the stride.
std::vector<Parameter> parameters_from(const gradsync_parameter* first, std::size_t count, Device device) {
  std::vector<Parameter> parameters;
  const std::size_t stride = count == 0 ? 0 : checked_size(&given(first, "parameters"), "parameters[0]");
  for (std::size_t id = 0; id < count; ++id) {
    try {
      const auto* element =
          reinterpret_cast<const gradsync_parameter*>(reinterpret_cast<const char*>(first) + (id * stride));
      const auto theirs = read_sized(element, "the parameter");
      if (theirs.size != stride) reject("its `size` differs from the first one's");
      const auto shape = given(theirs.shape, theirs.dimensions, "shape");
      parameters.push_back({text_or_empty(theirs.name),
                            {shape.begin(), shape.end()},
                            dtype_from(theirs.dtype),
                            theirs.hooks == 0 ? 1 : theirs.hooks,
                            gradient_from(theirs.gradient, device)});
    } catch (const UsageError& error) {
      reject("parameters[{}]: {}", id, error.what());
    }
  }
  return parameters;
}

Plan plan_from(const gradsync_reducer_options& options, std::size_t parameter_count) {
  Plan plan;
  auto rest = given(options.plan_order, parameter_count, "plan_order");
  for (const std::size_t size : given(options.plan_bucket_sizes, options.plan_bucket_count, "plan_bucket_sizes")) {
    if (size > rest.size()) reject("`plan_bucket_sizes` add up to more than the {} parameters", parameter_count);
    plan.buckets.push_back({{rest.begin(), rest.first(size).end()}});
    rest = rest.subspan(size);
  }
  return plan;
}

ReducerOptions reducer_options_from(const gradsync_reducer_options* theirs, std::size_t parameter_count) {
  const auto c = read_sized(theirs, "options");
  ReducerOptions options{.storage = enum_from(c.storage, GRADSYNC_VIEWS, Storage::staged, "storage"),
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
                         .plan_file = text_or_empty(c.plan_file)};
  if (c.first_bucket_bytes != 0) options.first_bucket_bytes = c.first_bucket_bytes;
  if (c.bucket_bytes != 0) options.bucket_bytes = c.bucket_bytes;
  if (c.wire_dtype != 0) options.wire_dtype = dtype_from(c.wire_dtype, "wire_dtype");
  if (c.plan_order != nullptr || c.plan_bucket_count != 0) options.plan = plan_from(c, parameter_count);
  return options;
}

template <class Call>
gradsync_status with_reducer(gradsync_reducer* reducer, Call call) {
  return guarded([&] { call(given(reducer, "reducer")); });
}

}  // namespace
}  // namespace gradsync::detail::c_api

using namespace gradsync::detail::c_api;
using gradsync::Stream;

gradsync_status gradsync_reducer_create(gradsync_group* group, const gradsync_parameter* parameters, size_t count,
                                        const gradsync_reducer_options* options, gradsync_reducer** reducer) {
  return guarded([&] {
    gradsync_reducer*& handle = given(reducer, "reducer");
    const gradsync::ProcessGroup& ranks = given(group, "group").group;
    handle = new gradsync_reducer{
        {ranks, parameters_from(parameters, count, ranks.device()), reducer_options_from(options, count)},
        ranks.device()};
  });
}

void gradsync_reducer_destroy(gradsync_reducer* reducer) { delete reducer; }

gradsync_status gradsync_reducer_gradient(gradsync_reducer* reducer, size_t id, gradsync_buffer* gradient) {
  return with_reducer(reducer,
                      [&](gradsync_reducer& own) { given(gradient, "gradient") = to_c(own.reducer.gradient(id)); });
}

gradsync_status gradsync_reducer_shard(gradsync_reducer* reducer, size_t id, int rank, size_t* begin, size_t* count) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const gradsync::Shard shard = own.reducer.shard(id, rank == -1 ? std::nullopt : std::optional(rank));
    std::tie(given(begin, "begin"), given(count, "count")) = std::pair(shard.begin, shard.count);
  });
}

gradsync_status gradsync_reducer_norm_buffer(gradsync_reducer* reducer, gradsync_buffer* norm) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    given(norm, "norm") = to_c(own.reducer.norm_buffer().as(gradsync::DType::f64));
  });
}

gradsync_status gradsync_reducer_skip_flag(gradsync_reducer* reducer, gradsync_buffer* flag) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    given(flag, "flag") = to_c(own.reducer.skip_flag().as(gradsync::DType::f32));
  });
}

gradsync_status gradsync_reducer_plan(gradsync_reducer* reducer, size_t* order, size_t* bucket_sizes,
                                      size_t* bucket_count) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const gradsync::Plan plan = own.reducer.plan();
    size_t* next_id = given(order, plan.buckets.size(), "order").data();
    size_t* next_size = given(bucket_sizes, plan.buckets.size(), "bucket_sizes").data();
    given(bucket_count, "bucket_count") = plan.buckets.size();
    for (const gradsync::Bucket& bucket : plan.buckets) {
      next_id = std::ranges::copy(bucket.parameters, next_id).out;
      *next_size++ = bucket.parameters.size();
    }
  });
}

gradsync_status gradsync_zero_gradients(gradsync_reducer* reducer, void* stream) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { own.reducer.zero_gradients({Stream(stream)}); });
}

gradsync_status gradsync_begin(gradsync_reducer* reducer, const gradsync_pass_options* options) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const auto pass = read_sized(options, "options");
    if ((pass.step != 0 && !pass.has_step) || (pass.weight != 0 && !pass.has_weight)) {
      gradsync::detail::reject("gradsync_begin: a `step` needs `has_step`, and a `weight` needs `has_weight`");
    }
    own.reducer.begin({!pass.no_sync, Stream(pass.stream), pass.has_step ? std::optional(pass.step) : std::nullopt,
                       pass.has_weight ? pass.weight : 1});
    own.pass_stream = pass.stream;
  });
}

gradsync_status gradsync_mark_ready(gradsync_reducer* reducer, size_t id, const gradsync_hook_options* options) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    if (options == nullptr) return own.reducer.mark_ready(id);
    const auto hook = read_sized(options, "options");
    own.reducer.mark_ready(id, {gradient_from(hook.gradient, own.device), own.or_of_pass(hook.stream).stream});
  });
}

gradsync_status gradsync_mark_unused(gradsync_reducer* reducer, size_t id) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { own.reducer.mark_unused(id); });
}

gradsync_status gradsync_finish(gradsync_reducer* reducer, void* stream) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { own.keep(own.reducer.finish(own.or_of_pass(stream))); });
}

gradsync_status gradsync_abandon(gradsync_reducer* reducer, void* stream) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { own.keep(own.reducer.abandon(own.or_of_pass(stream))); });
}

gradsync_status gradsync_cancel(gradsync_reducer* reducer) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { own.reducer.cancel(); });
}

gradsync_status gradsync_join(gradsync_reducer* reducer, void* stream, bool* took_part) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    bool& answer = given(took_part, "took_part");
    const auto step = own.reducer.join({Stream(stream)});
    own.keep(step);
    answer = step.has_value();
  });
}

gradsync_status gradsync_allgather_shards(gradsync_reducer* reducer, const gradsync_buffer* parameters, size_t count,
                                          void* stream, gradsync_work** work) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    hand_over(work, stream, [&] {
      return own.reducer.allgather_shards(buffers_from(parameters, count, own.device), {Stream(stream)});
    });
  });
}

gradsync_status gradsync_step_outcome(gradsync_reducer* reducer, gradsync_outcome* outcome) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const gradsync::Step step = own.step();
    write_sized<gradsync_outcome>({0, step.number(), step.total_weight(), step.collectives(), step.reduced(), {}},
                                  outcome, "outcome");
  });
}

gradsync_status gradsync_step_used(gradsync_reducer* reducer, size_t id, bool* used) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { given(used, "used") = own.step().used(id); });
}

gradsync_status gradsync_step_gradient(gradsync_reducer* reducer, size_t id, gradsync_buffer* gradient) {
  return with_reducer(reducer,
                      [&](gradsync_reducer& own) { given(gradient, "gradient") = to_c(own.step().gradient(id)); });
}

gradsync_status gradsync_step_norm(gradsync_reducer* reducer, double* norm, bool* finite) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const gradsync::GradientNorm found = own.step().norm();
    std::tie(given(norm, "norm"), given(finite, "finite")) = std::pair(found.value, found.finite);
  });
}

gradsync_status gradsync_step_synchronize(gradsync_reducer* reducer) {
  return with_reducer(reducer, [&](gradsync_reducer& own) { own.step().synchronize(); });
}

gradsync_status gradsync_step_statistics(gradsync_reducer* reducer, gradsync_statistics* statistics) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const gradsync::StepStatistics all = own.step().statistics();
    write_sized<gradsync_statistics>({0, all.backward_us, all.exposed_us, all.communication_us, all.gradient_bytes,
                                      all.wire_bytes, all.buckets.size()},
                                     statistics, "statistics");
  });
}

gradsync_status gradsync_step_bucket_timing(gradsync_reducer* reducer, size_t bucket, gradsync_bucket_timing* timing) {
  return with_reducer(reducer, [&](gradsync_reducer& own) {
    const auto all = own.step().timings();
    if (bucket >= all.size()) gradsync::detail::reject("there is no bucket {}, only {} in all", bucket, all.size());
    const gradsync::BucketTiming& one = all[bucket];
    write_sized<gradsync_bucket_timing>(
        {0, one.size_bytes, one.wire_bytes, one.ready_us, one.launched_us, one.started_us, one.done_us}, timing,
        "timing");
  });
}
