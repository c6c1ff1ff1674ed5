#include "reducer/step/gradient_norm.hpp"

namespace gradsync::detail {

NormReduction::NormReduction(Backend& backend, bool deterministic)
    : backend_(backend),
      on_host_(backend.allocate(2 * sizeof(double), Memory::control)),
      on_device_(backend.context().device.is_host() ? on_host_ : backend.allocate(2 * sizeof(double), Memory::group)),
      operation_{{"the norm"},
                 backend.context().device,
                 op::Norm{.deterministic = deterministic,
                          .result = static_cast<double*>(on_device_.get()),
                          .host_result = static_cast<double*>(on_host_.get())}} {}

GradientNorm NormReduction::value() const {
  const auto* report = static_cast<const double*>(on_host_.get());
  return {report[0], report[1] == 0};
}

}  // namespace gradsync::detail
