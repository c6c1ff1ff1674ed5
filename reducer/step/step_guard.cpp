#include "reducer/step/step_guard.hpp"

namespace gradsync::detail {

StepGuard::StepGuard(Backend& backend, const GradientStore& gradients, const Allocation& norm)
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

Ticket StepGuard::submit(std::int64_t step, bool captured) {
  operation_.label.step = step;
  operation_.captured = captured;
  return backend_.submit(operation_);
}

}  // namespace gradsync::detail
