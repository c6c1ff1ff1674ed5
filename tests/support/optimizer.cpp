#include "tests/support/optimizer.hpp"

#include <cstdlib>
#include <cstring>

#if GRADSYNC_HAS_CUDA
#include "comm/device/cuda/runtime.hpp"
#endif

namespace gradsync::test {

Optimizer::Optimizer(const Gradient& gradient, Allocation skip_flag)
    : gradient_(gradient), skip_flag_(std::move(skip_flag)), weights_(gradient.count) {
  const std::size_t size_bytes = (gradient.count + 1) * sizeof(float);
  if (gradient.device.is_host()) copies_.reset(static_cast<float*>(std::malloc(size_bytes)), std::free);
#if GRADSYNC_HAS_CUDA
  if (!gradient.device.is_host()) {
    copies_ = std::static_pointer_cast<float>(
        detail::cuda::allocate_pinned(size_bytes, gradient.device, std::chrono::seconds(5)));
  }
#endif
}

void Optimizer::step() {
  if (gradient_.device.is_host()) {
    std::memcpy(copies_.get(), skip_flag_.data(), sizeof(float));
    std::memcpy(copies_.get() + 1, gradient_.data, gradient_.count * sizeof(float));
    return update();
  }
#if GRADSYNC_HAS_CUDA
  using detail::cuda::check;
  cudaStream_t stream = detail::cuda::native(current_stream(gradient_.device));
  check(cudaMemcpyAsync(copies_.get(), skip_flag_.data(), sizeof(float), cudaMemcpyDefault, stream), "a copy");
  check(cudaMemcpyAsync(copies_.get() + 1, gradient_.data, gradient_.count * sizeof(float), cudaMemcpyDefault, stream),
        "a copy");
  const auto kernel = [](void* self) { static_cast<Optimizer*>(self)->update(); };
  check(cudaLaunchHostFunc(stream, kernel, this), "cudaLaunchHostFunc");
#endif
}

void Optimizer::update() {
  if (*copies_ != 0) return;
  for (std::size_t i = 0; i < weights_.size(); ++i) weights_[i] = (weights_[i] / 2) + copies_.get()[i + 1];
}

Values Optimizer::weights() const {
#if GRADSYNC_HAS_CUDA
  if (!gradient_.device.is_host()) {
    detail::cuda::check(cudaStreamSynchronize(detail::cuda::native(current_stream(gradient_.device))),
                        "cudaStreamSynchronize");
  }
#endif
  return {weights_.begin(), weights_.end()};
}

double Optimizer::after(const Values& gradients) {
  double weight = 0;
  for (const double gradient : gradients) weight = (weight / 2) + gradient;
  return weight;
}

}  // namespace gradsync::test
