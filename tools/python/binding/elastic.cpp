#include <gradsync/elastic.hpp>

#include "tools/python/binding/dlpack.hpp"
#include "tools/python/binding/init_options.hpp"

namespace gradsync::python {

template <>
struct Convert<ElasticOptions> {
  static ElasticOptions from(PyObject* object) {
    ElasticOptions options;
    std::int64_t replacement_timeout_ms = 0;
    read(object, "init", options.init);
    read(object, "recovery", options.recovery);
    read(object, "min_size", options.min_size);
    read(object, "replacement_timeout_ms", replacement_timeout_ms);
    read(object, "first_step", options.first_step);
    read(object, "first_batch", options.first_batch);
    options.replacement_timeout = std::chrono::milliseconds(replacement_timeout_ms);
    return options;
  }
};

std::vector<PyMethodDef> elastic_functions() {
  using Job = const Handle<ElasticJob>&;
  return {define("elastic_job", [](const ElasticOptions& options) { return ElasticJob(options); }),
          define("elastic_group", [](Job job) { return job->group(); }),
          define("elastic_keep_reducer", [](Job job, const Handle<Reducer>& reducer) { job->keep(*reducer); }),
          define("elastic_keep", [](Job job, const RawBuffers& raw) { job->keep(raw.buffers); }),
          define("elastic_keep_forward_state",
                 [](Job job, const RawBuffers& raw) { job->keep_forward_state(raw.buffers); }),
          define("elastic_keep_callbacks",
                 [](Job job, const Callback& save, const Callback& load, const std::string& signature) {
                   job->keep(StateCallbacks{[save] { return save().value_or(""); },
                                            [load](const std::string& saved) { load(Bytes{saved}); }, signature});
                 }),
          define("elastic_next",
                 [](Job job, std::int64_t end) {
                   const auto turn = job->next(end);
                   return turn ? std::optional(std::tuple(turn->step, turn->rank, turn->size, turn->batch, turn->epoch))
                               : std::nullopt;
                 }),
          define("elastic_commit", [](Job job) { job->commit(); }),
          define("elastic_end_early", [](Job job) { job->end_early(); }),
          define("elastic_retry", [](Job job) { job->retry(); }),
          define("elastic_leave", [](Job job, const std::string& reason) { job->leave(reason); }),
          define("elastic_progress",
                 [](Job job) {
                   const auto progress = job->progress();
                   return progress ? std::optional(std::tuple(progress->step, progress->batch)) : std::nullopt;
                 }),
          define("elastic_reports", [](Job job) { return job->reports(); })};
}

}  // namespace gradsync::python
