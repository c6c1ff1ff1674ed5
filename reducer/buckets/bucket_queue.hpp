#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include <gradsync/parameter.hpp>

namespace gradsync::detail {

/// Decides when buckets are launched: strictly in plan order, each as soon as it and all earlier ones are full. So all
/// ranks issue the same collectives in the same order, in whatever order their hooks fire.
class BucketQueue {
 public:
  BucketQueue(Plan plan, std::size_t parameter_count)
      : plan_(std::move(plan)), bucket_of_(parameter_count), missing_(plan_.buckets.size()) {
    for (std::size_t bucket = 0; bucket < plan_.buckets.size(); ++bucket) {
      for (const ParameterId id : plan_.buckets[bucket].parameters) bucket_of_[id] = bucket;
    }
    reset();
  }

  [[nodiscard]] const Plan& plan() const { return plan_; }

  /// Starts a pass with all buckets empty.
  void reset() {
    for (std::size_t bucket = 0; bucket < missing_.size(); ++bucket) {
      missing_[bucket] = plan_.buckets[bucket].parameters.size();
    }
    next_ = 0;
  }

  /// Call this once for each parameter in a pass. Returns the parameter's bucket if that is now full.
  std::optional<std::size_t> fill(ParameterId id) {
    const std::size_t bucket = bucket_of_[id];
    if (--missing_[bucket] > 0) return std::nullopt;
    return bucket;
  }
  /// Removes and returns the next bucket of the plan, if it is full.
  std::optional<std::size_t> take() {
    if (next_ == missing_.size() || missing_[next_] > 0) return std::nullopt;
    return next_++;
  }

 private:
  Plan plan_;
  std::vector<std::size_t> bucket_of_;
  std::vector<std::size_t> missing_;
  std::size_t next_ = 0;
};

}  // namespace gradsync::detail
