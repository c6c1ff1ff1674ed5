// Translates libtorch's tensors, devices and streams into gradsync's. It is a private part of <gradsync/torch.hpp>.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include <gradsync/buffer.hpp>
#include <gradsync/stream.hpp>

namespace gradsync::detail::libtorch {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;

  [[nodiscard]] std::string quoted() const { return '"' + name + '"'; }
};

using NamedTensors = std::vector<NamedTensor>;

inline at::Device torch_device(Device device) {
  return device.is_host() ? at::Device(at::kCPU) : at::Device(at::kCUDA, static_cast<at::DeviceIndex>(device.index()));
}

/// Asks through libtorch's table of devices, so that a program needs neither CUDA's headers nor libtorch_cuda.
inline c10::Stream current_torch_stream(Device device) {
  const at::Device own = torch_device(device);
  return c10::impl::VirtualGuardImpl(own.type()).getStream(own);
}

inline Stream current_stream_of_torch(Device device) {
  return device.is_host() ? Stream() : Stream(current_torch_stream(device).native_handle());
}

/// Returns nothing for a type that the Reducer cannot average.
inline std::optional<DType> gradient_dtype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble: return DType::f64;
    case at::kFloat: return DType::f32;
    case at::kHalf: return DType::f16;
    case at::kBFloat16: return DType::bf16;
    default: return std::nullopt;
  }
}

/// Views a tensor without gaps as bytes, which lets tensors of every type be broadcast and compared.
inline Buffer bytes_of(const at::Tensor& tensor, Device device) {
  return {tensor.data_ptr(), tensor.nbytes(), DType::u8, device};
}

/// Calls `visit` for each tensor in `value`, looking into ranges, tuples, pairs and optionals.
template <class Value, class Visit>
void for_each_tensor(const Value& value, const Visit& visit) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    visit(value);
  } else if constexpr (std::ranges::range<const Value>) {
    // A path or a JSON value is a range of its own type, and may even be its own element.
    if constexpr (!std::is_same_v<std::ranges::range_value_t<const Value>, Value>) {
      for (const auto& element : value) for_each_tensor(element, visit);
    }
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](const auto&... elements) { (for_each_tensor(elements, visit), ...); }, value);
  } else if constexpr (requires { value.has_value() ? &*value : nullptr; }) {
    if (value.has_value()) for_each_tensor(*value, visit);
  }
}

}  // namespace gradsync::detail::libtorch
