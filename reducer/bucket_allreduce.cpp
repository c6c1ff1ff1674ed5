#include "reducer/bucket_allreduce.hpp"

namespace gradsync::detail {

BucketAllreduce::BucketAllreduce(Backend& backend, const Gradients& gradients, const ReducerOptions& options,
                                 const Bucket& bucket, std::size_t index)
    : backend_(backend),
      gradients_(gradients),
      options_(options),
      members_(bucket.parameters),
      operation_{.label = {"bucket", static_cast<std::int64_t>(index)},
                 .device = backend.context().device,
                 .dtype = gradients.home(members_[0]).dtype,
                 .outputs = gradients.ranges(members_),
                 .arithmetic = arithmetic(options),
                 .loads_everything = options.storage == Storage::staged,
                 .timing = options.record_timings ? std::make_shared<Timing>() : nullptr} {}

Ticket BucketAllreduce::launch(const Window& window, const Contribution& contribution, std::int64_t step) {
  const bool alone = backend_.context().size == 1 && contribution.own_weight == 1;
  operation_.kind = alone ? Kind::local : Kind::allreduce;
  operation_.weights = contribution.weights;
  operation_.label.step = step;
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
    if (staged && options_.copy_back) operation_.stores.push_back({home.data, window.given(id), home.count});
  }
  if (alone && operation_.loads.empty() && !operation_.timing) return 0;
  return backend_.submit(operation_);
}

}  // namespace gradsync::detail
