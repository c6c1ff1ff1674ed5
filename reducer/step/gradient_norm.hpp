#pragma once

#include <cstdint>
#include <memory>

#include "reducer/storage/gradient_store.hpp"

namespace gradsync::detail {

/// Computes the global norm of the reduced gradients. Each rank sums the squares of the slices that it would own if
/// they were sharded, so the ranks share the work, and the bits depend neither on `sharded` nor on the plan.
class NormReduction {
 public:
  /// Collective.
  NormReduction(Backend& backend, bool deterministic)
      : backend_(backend),
        on_host_(backend.allocate(2 * sizeof(double), Memory::control)),
        on_device_(backend.context().device.is_host() ? on_host_ : backend.allocate(2 * sizeof(double), Memory::group)),
        operation_{{"the norm"},
                   backend.context().device,
                   op::Norm{.deterministic = deterministic,
                            .result = static_cast<double*>(on_device_.get()),
                            .host_result = static_cast<double*>(on_host_.get())}} {}

  /// Call this after the step's buckets. `result_of(id)` returns the buffer that holds a reduced gradient.
  template <class ResultOf>
  Ticket submit(std::size_t parameter_count, ResultOf result_of, std::int64_t step, bool captured) {
    const Context& context = backend_.context();
    std::vector<Buffer>& inputs = std::get<op::Norm>(operation_.body).inputs;
    inputs.clear();
    for (ParameterId id = 0; id < parameter_count; ++id) {
      inputs.push_back(
          Slice::of(result_of(id), static_cast<std::size_t>(context.size), static_cast<std::size_t>(context.rank)));
    }
    operation_.label.step = step;
    operation_.captured = captured;
    return backend_.submit(operation_);
  }

  [[nodiscard]] Allocation buffer() const {
    return Access::allocation(on_device_, 2 * sizeof(double), operation_.device);
  }
  /// Call this only after the last `submit` has finished.
  [[nodiscard]] GradientNorm value() const {
    const auto* report = static_cast<const double*>(on_host_.get());
    return {report[0], report[1] == 0};
  }

 private:
  Backend& backend_;
  std::shared_ptr<void> on_host_;
  std::shared_ptr<void> on_device_;
  Operation operation_;
};

}  // namespace gradsync::detail
