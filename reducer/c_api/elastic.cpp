// The C API of `ElasticJob`.
#include <gradsync/elastic.hpp>

#include "reducer/c_api/boundary.hpp"
#include "reducer/c_api/reducer_handle.hpp"

struct gradsync_elastic {  // NOLINT(readability-identifier-naming): C's name
  gradsync::ElasticJob job;
  gradsync::Device device = job.group().device();
  /// This is empty during `next`, so that the job alone holds a group that it leaves.
  std::optional<gradsync_group> group{{job.group()}};
};

namespace gradsync::detail::c_api {
namespace {

ElasticOptions elastic_options_from(const gradsync_elastic_options* from_caller, int device) {
  const auto c = read_sized(from_caller, "options");
  ElasticOptions options{.init = init_options_from(c.init, device),
                         .recovery = enum_from(c.recovery, GRADSYNC_REPLACE, Recovery::shrink, "recovery"),
                         .first_step = c.first_step,
                         .first_batch = c.first_batch == 0 ? std::nullopt : std::optional(c.first_batch)};
  if (c.min_size != 0) options.min_size = c.min_size;
  if (c.replacement_timeout_ms != 0) options.replacement_timeout = std::chrono::milliseconds(c.replacement_timeout_ms);
  return options;
}

template <class Call>
gradsync_status with_job(gradsync_elastic* job, Call call) {
  return guarded([&] { call(non_null(job, "job").job); });
}

}  // namespace
}  // namespace gradsync::detail::c_api

using namespace gradsync::detail::c_api;
using gradsync::ElasticJob;

gradsync_status gradsync_elastic_create(int device, const gradsync_elastic_options* options, gradsync_elastic** job) {
  return guarded([&] {
    gradsync_elastic*& handle = non_null(job, "job");
    handle = new gradsync_elastic{ElasticJob(elastic_options_from(options, device))};
  });
}

void gradsync_elastic_destroy(gradsync_elastic* job) { delete job; }

gradsync_group* gradsync_elastic_group(gradsync_elastic* job) {
  return job != nullptr && job->group ? &*job->group : nullptr;
}

gradsync_status gradsync_elastic_keep_reducer(gradsync_elastic* job, gradsync_reducer* reducer) {
  return with_job(job, [&](ElasticJob& one) { one.keep(non_null(reducer, "reducer").reducer); });
}

gradsync_status gradsync_elastic_keep(gradsync_elastic* job, const gradsync_buffer* state, size_t count) {
  return with_job(job, [&](ElasticJob& one) { one.keep(buffers_from(state, count, job->device)); });
}

gradsync_status gradsync_elastic_keep_forward_state(gradsync_elastic* job, const gradsync_buffer* state, size_t count) {
  return with_job(job, [&](ElasticJob& one) { one.keep_forward_state(buffers_from(state, count, job->device)); });
}

gradsync_status gradsync_elastic_next(gradsync_elastic* job, int64_t end, gradsync_turn* turn) {
  const gradsync_status status = with_job(job, [&](ElasticJob& one) {
    checked_size(&non_null(turn, "turn"), "turn");
    job->group.reset();
    const auto next = one.next(end);
    const gradsync::Turn found = next.value_or(gradsync::Turn{.step = end});
    write_sized(
        gradsync_turn{
            0, found.step, found.batch, found.epoch, found.rank, found.size, !next, !next && one.reports(), {}},
        turn, "turn");
  });
  std::ignore = job == nullptr || job->group ? GRADSYNC_OK : guarded([&] { job->group = {job->job.group()}; });
  return status;
}

gradsync_status gradsync_elastic_commit(gradsync_elastic* job) {
  return with_job(job, [](ElasticJob& one) { one.commit(); });
}

gradsync_status gradsync_elastic_end_early(gradsync_elastic* job) {
  return with_job(job, [](ElasticJob& one) { one.end_early(); });
}

gradsync_status gradsync_elastic_retry(gradsync_elastic* job) {
  return with_job(job, [](ElasticJob& one) { one.retry(); });
}

gradsync_status gradsync_elastic_leave(gradsync_elastic* job, const char* reason) {
  return with_job(job, [&](ElasticJob& one) { one.leave(text_or_empty(reason)); });
}

gradsync_status gradsync_elastic_progress(gradsync_elastic* job, int64_t* step, int64_t* batch) {
  return with_job(job, [&](const ElasticJob& one) {
    const gradsync::ElasticProgress progress = one.progress().value_or(gradsync::ElasticProgress{-1, -1});
    std::tie(non_null(step, "step"), non_null(batch, "batch")) = std::pair(progress.step, progress.batch);
  });
}
