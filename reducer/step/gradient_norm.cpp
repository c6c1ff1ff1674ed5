#include "reducer/step/gradient_norm.hpp"

namespace gradsync::detail {

NormReduction::NormReduction(Backend& backend, bool deterministic)
    : backend_(backend),
      on_host_(backend.allocate(2 * sizeof(double), Backend::Memory::control)),
      on_device_(backend.context().device.is_host() ? on_host_
                                                    : backend.allocate(2 * sizeof(double), Backend::Memory::group)),
      operation_{.kind = Kind::norm,
                 .label = {"the norm"},
                 .device = backend.context().device,
                 .dtype = DType::f64,
                 .outputs = {{on_device_.get(), 2, DType::f64, backend.context().device}},
                 .arithmetic = {.deterministic = deterministic},
                 .report = on_host_.get()} {}

GradientNorm NormReduction::value() const {
  const auto* report = static_cast<const double*>(on_host_.get());
  return {report[0], report[1] == 0};
}

}  // namespace gradsync::detail
