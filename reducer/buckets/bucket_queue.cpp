#include "reducer/buckets/bucket_queue.hpp"

#include <utility>

namespace gradsync::detail {

BucketQueue::BucketQueue(Plan plan, std::size_t parameter_count)
    : plan_(std::move(plan)), bucket_of_(parameter_count), missing_(plan_.buckets.size()) {
  for (std::size_t bucket = 0; bucket < plan_.buckets.size(); ++bucket) {
    for (const ParameterId id : plan_.buckets[bucket].parameters) bucket_of_[id] = bucket;
  }
  reset();
}

void BucketQueue::reset() {
  for (std::size_t bucket = 0; bucket < missing_.size(); ++bucket) {
    missing_[bucket] = plan_.buckets[bucket].parameters.size();
  }
  next_ = 0;
}

std::optional<std::size_t> BucketQueue::take() {
  if (next_ == missing_.size() || missing_[next_] > 0) return std::nullopt;
  return next_++;
}

}  // namespace gradsync::detail
