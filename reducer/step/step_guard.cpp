#include "reducer/step/step_guard.hpp"

namespace gradsync::detail {

StepGuard::StepGuard(Backend& backend, const GradientStore& gradients, const Allocation& norm)
    : backend_(backend),
      operation_{.kind = Kind::token, .label = {"the step token"}, .device = backend.context().device} {
  const auto memory = operation_.device.is_host() ? Backend::Memory::control : Backend::Memory::group;
  skip_flag_ = Access::allocation(backend.allocate(sizeof(float), memory), sizeof(float), operation_.device);
  operation_.outputs.push_back(skip_flag_.as(DType::f32));
  if (norm.data() != nullptr) operation_.outputs.push_back(norm.as(DType::f64));
  for (const auto& [dtype, segments] : gradients.zeroing()) {
    for (const Segment& segment : segments)
      operation_.stores.push_back({nullptr, segment.to, segment.count * size_of(dtype)});
  }
}

Ticket StepGuard::submit(std::int64_t step, bool captured) {
  operation_.label.step = step;
  operation_.captured = captured;
  return backend_.submit(operation_);
}

}  // namespace gradsync::detail
