#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "reducer/storage/gradient_store.hpp"

namespace gradsync::detail {

/// One bucket of one step, ready to be reduced. The backend already waits for the streams that wrote its gradients.
struct BucketLaunch {
  /// The bucket's position in the plan.
  std::size_t index = 0;
  /// The copies into the gradient buffers before the reduction, and out of them afterwards.
  const Copies& copies;
  /// See `op::Reduction::weights`. Null without step agreement.
  const double* weights = nullptr;
  double own_weight = 1;
  Label label{};
  bool captured = false;
  std::shared_ptr<Timing> timing{};

  /// Makes `operation` one of the bucket's. The bucket's time runs from the start of the `first` to the end of the
  /// last.
  void stamp(Operation& operation, bool first = true) const {
    operation.label = label;
    operation.captured = captured;
    operation.timing = timing;
    operation.continues_timing = !first;
  }
};

/// The strategy for reducing a bucket. `StepRunner` decides when a bucket is launched, and this decides how: it submits
/// operations that leave the result in the gradient buffers. State that must survive a new plan belongs to a parameter,
/// and not to a bucket. All ranks get the same calls in the same order, one at a time.
class BucketReduction {
 public:
  virtual ~BucketReduction() = default;

  /// This is called before the first launch, and whenever the buckets are rebuilt. It is not collective.
  virtual void set_plan(const Plan& plan) = 0;
  /// Submits the bucket's operations without waiting for them. Returns the last ticket, or 0 if there were none.
  virtual Ticket launch(const BucketLaunch& bucket) = 0;
  /// Returns operations like those of `launch`, for `Backend::warm_up`. They must stay valid until the next launch.
  virtual std::vector<const Operation*> sample(const BucketLaunch& /*bucket*/) { return {}; }
  /// How many of the backend's collectives so far were the user's own.
  [[nodiscard]] virtual std::uint64_t user_collectives() const { return 0; }
  /// How many bytes the bucket has on the wire.
  [[nodiscard]] virtual std::size_t wire_bytes(std::size_t index) const = 0;
};

/// The arguments outlive the result.
using MakeReduction = std::function<std::unique_ptr<BucketReduction>(Backend&, const ParameterTable&,
                                                                     const GradientStore&, const ReducerOptions&)>;

}  // namespace gradsync::detail
