#pragma once

#include <cstdint>

#include "reducer/storage/gradient_store.hpp"

namespace gradsync::detail {

/// Keeps corrupted gradients from an optimiser that is already on the stream. It owns the skip flag, and ends each step
/// with an `op::StepToken` where the backend needs one.
class StepGuard {
 public:
  /// Collective. `norm` may be empty.
  StepGuard(Backend& backend, const GradientStore& gradients, const Allocation& norm)
      : backend_(backend), operation_{.label = {"the step token"}, .device = backend.context().device} {
    const auto memory = operation_.device.is_host() ? Memory::control : Memory::group;
    skip_flag_ = Access::allocation(backend.allocate(sizeof(float), memory), sizeof(float), operation_.device);
    op::StepToken token{static_cast<float*>(skip_flag_.data()), static_cast<double*>(norm.data())};
    for (const auto& [dtype, segments] : gradients.zeroing()) {
      for (const Segment& segment : segments)
        token.gradients.push_back({nullptr, segment.to, segment.count * size_of(dtype)});
    }
    operation_.body = std::move(token);
  }

  [[nodiscard]] const Allocation& skip_flag() const { return skip_flag_; }
  [[nodiscard]] const Operation& operation() const { return operation_; }

  /// Makes a failed step zero the `Buffer` that `result_of(id)` returns, instead of each gradient buffer.
  template <class ResultOf>
  void set_results(std::size_t parameter_count, ResultOf result_of) {
    std::vector<Segment>& gradients = std::get<op::StepToken>(operation_.body).gradients;
    gradients.clear();
    for (ParameterId id = 0; id < parameter_count; ++id) {
      const Buffer result = result_of(id);
      gradients.push_back({nullptr, result.data, size_bytes(result)});
    }
  }
  /// Call this after all other collectives of the step.
  Ticket submit(std::int64_t step, bool captured) {
    operation_.label.step = step;
    operation_.captured = captured;
    return backend_.submit(operation_);
  }

 private:
  Backend& backend_;
  Allocation skip_flag_;
  Operation operation_;
};

}  // namespace gradsync::detail
