#include "reducer/bucket_allreduce.hpp"

namespace gradsync::detail {

BucketAllreduce::BucketAllreduce(Backend& backend, const Gradients& gradients, const ReducerOptions& options,
                                 const Bucket& bucket, std::size_t index)
    : backend_(backend),
      gradients_(gradients),
      options_(options),
      members_(bucket.parameters),
      operation_{.kind = backend.context().size > 1 ? Kind::allreduce : Kind::local,
                 .label = {"bucket", static_cast<std::int64_t>(index)},
                 .device = backend.context().device,
                 .dtype = gradients.home(members_[0]).dtype,
                 .outputs = gradients.ranges(members_),
                 .arithmetic = arithmetic(options),
                 .loads_everything = options.storage == Storage::staged,
                 .timing = options.record_timings ? std::make_shared<Timing>() : nullptr} {}

Ticket BucketAllreduce::launch(const Window& window, std::int64_t step) {
  const bool alone = operation_.kind == Kind::local;
  operation_.label.step = step;
  operation_.loads.clear();
  operation_.stores.clear();
  for (const ParameterId id : members_) {
    const Gradient& home = gradients_.home(id);
    if (!window.used(id)) {
      if (!options_.send_unused_contents) operation_.loads.push_back({nullptr, home.data, home.count});
    } else if (options_.storage == Storage::staged && !(alone && options_.copy_back)) {
      operation_.loads.push_back({window.given(id), home.data, home.count});
      if (options_.copy_back) operation_.stores.push_back({home.data, window.given(id), home.count});
    }
  }
  if (alone && operation_.loads.empty() && !operation_.timing) return 0;
  return backend_.submit(operation_);
}

}  // namespace gradsync::detail
