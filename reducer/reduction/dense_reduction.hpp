#pragma once

#include <cstdint>
#include <vector>

#include "comm/group/backend.hpp"
#include "reducer/step/window.hpp"
#include "reducer/storage/gradient_store.hpp"

namespace gradsync::detail {

/// What a rank brings to a step, beside its gradients.
struct Contribution {
  /// See `Operation::weights`.
  const double* weights = nullptr;
  double own_weight = 1;
  /// The caller may have released its staged gradients already.
  bool abandoned = false;

  [[nodiscard]] bool counts() const { return own_weight > 0 && !abandoned; }
};

/// How a bucket is reduced: by one dense allreduce (or reduce-scatter) of its homes, with the packing, zeroing and
/// unpacking that the storage calls for. The rest of the Reducer knows only when.
class BucketAllreduce {
 public:
  BucketAllreduce(Backend& backend, const GradientStore& gradients, const ReducerOptions& options, const Bucket& bucket,
                  std::size_t index);

  /// For gradients of `dtype`.
  static Arithmetic arithmetic(const ReducerOptions& options, DType dtype);

  /// Returns 0 if there was nothing to do, as is usual on a single rank.
  Ticket launch(const Window& window, const Contribution& contribution, std::int64_t step, bool captured);

  /// For `Backend::prepare`: an operation of the same shape as those that `launch` will submit.
  const Operation& sample(const Window& window, const double* weights);

  /// Its sizes, with no times.
  [[nodiscard]] BucketTiming sizes() const;

  /// Null unless timings are recorded.
  [[nodiscard]] const std::shared_ptr<Timing>& timing() const { return operation_.timing; }

 private:
  void describe(const Window& window, const Contribution& contribution);

  Backend& backend_;
  const GradientStore& gradients_;
  const ReducerOptions& options_;
  std::vector<ParameterId> members_;
  Operation operation_;
};

}  // namespace gradsync::detail
