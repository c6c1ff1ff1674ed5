// Which of PyTorch's events mean what.
#include "tools/cli/import/record.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "tools/cli/status.hpp"

namespace gradsync::cli {
namespace {

constexpr std::size_t kMostKinds = 500'000;

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

Events::Span span_of(const Record& record) {
  const double begin = number_in<double>(record.time).value_or(NAN);
  const double duration = record.duration.empty() ? 0 : number_in<double>(record.duration).value_or(NAN);
  if (!(std::abs(begin) < 1e19) || !(std::abs(duration) < 1e19)) {
    throw BadInput(fmt::format("the event {:?} has no proper time", record.name.substr(0, 100)));
  }
  return {begin, begin + std::max(duration, 0.0), static_cast<std::uint32_t>(std::hash<std::string>()(record.thread))};
}

/// Nothing if the input is no tensor, as for a parameter that got no gradient.
std::optional<DType> dtype_of(std::string_view type) {
  if (type.starts_with("Tensor(") && type.ends_with(')')) type = type.substr(7, type.size() - 8);
  if (type.empty() || type == "None" || type.starts_with("nullptr")) return std::nullopt;
  static constexpr std::array<std::string_view, 4> kNames{"double", "float", "c10::Half", "c10::BFloat16"};
  const auto* found = std::ranges::find(kNames, type);
  if (found == kNames.end()) {
    throw BadInput(
        fmt::format("a gradient has the type {:?}, but gradsync takes only real floating-point ones of 16 to 64 bits",
                    type.substr(0, 100)));
  }
  return static_cast<DType>(found - kNames.begin());
}

Events::Span span_with_kind(const Record& record, DType dtype, TensorKinds& kinds) {
  Events::Span span = span_of(record);
  span.kind = kinds.try_emplace({record.shape, dtype}, static_cast<std::uint32_t>(kinds.size())).first->second;
  if (kinds.size() > kMostKinds) throw BadInput(fmt::format("there are more shapes than the limit of {}", kMostKinds));
  return span;
}

void keep_hook(const Record& record, Events& events, TensorKinds& kinds) {
  if (!record.has_shape || !record.has_type) {
    ++events.hooks_without_shape;
    return;
  }
  const std::optional<DType> dtype = dtype_of(record.type);
  if (!dtype) return;
  if (std::ranges::any_of(record.shape, [](std::int64_t extent) { return extent < 0; })) {
    throw BadInput("a gradient's shape has something other than whole numbers from 0 up");
  }
  events.hooks.push_back(span_with_kind(record, *dtype, kinds));
}

bool keep_operator(const Record& record, Events& events, TensorKinds& kinds) {
  const std::string_view name = record.name;
  if (name == "torch::autograd::AccumulateGrad") {
    keep_hook(record, events, kinds);
  } else if (name.starts_with("autograd::engine::evaluate_function")) {
    events.nodes.push_back(span_of(record));
  } else if (name.starts_with("ProfilerStep#")) {
    const Events::Span span = span_of(record);
    events.steps.push_back({span.begin, span.end, number_in<std::int64_t>(name.substr(13)).value_or(0)});
  } else if (name.starts_with("Optimizer.step#")) {
    events.optimiser_ends.push_back(span_of(record).end);
  } else if (is_one_of(name, {"DistributedDataParallel.forward", "aten::ones_like"})) {
    events.pass_marks.push_back(span_of(record).begin);
  } else if (is_one_of(name, {"nccl:all_reduce", "gloo:all_reduce", "c10d::allreduce_"})) {
    // The last is where the host asks for one of the other two, so its elements are not counted again.
    double elements = record.has_shape && !name.starts_with("c10d") ? 1 : 0;
    for (const std::int64_t extent : record.shape) elements *= static_cast<double>(extent);
    events.allreduces.push_back({span_of(record).begin, elements, is_one_of(record.type, {"int", "Tensor(int)"})});
    if (name.starts_with("gloo")) events.allreduce_ends.push_back(span_of(record).end);
  } else if (name == "gloo:broadcast") {
    events.broadcast_waits.push_back(span_of(record));
  } else if (name == "CheckpointFunctionBackward") {
    events.checkpoints.push_back(span_of(record));
  } else if (name == "aten::detach" && is_one_of(record.type, {"double", "float", "c10::Half", "c10::BFloat16"})) {
    events.detached.push_back(span_with_kind(record, dtype_of(record.type).value_or(DType::f32), kinds));
  } else {
    return false;
  }
  return true;
}

}  // namespace

bool keep(const Record& record, Events& events, TensorKinds& kinds) {
  if (events.is_execution_trace) return keep_operator(record, events, kinds);
  if (record.phase != "X" || record.category == "gpu_user_annotation") return false;
  const bool is_launch = is_one_of(record.category, {"cuda_runtime", "cuda_driver", "Runtime"});
  if (!is_launch && !is_one_of(record.category, {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"})) {
    return keep_operator(record, events, kinds);
  }
  const std::optional<std::uint64_t> correlation = number_in<std::uint64_t>(record.correlation);
  const std::string_view start = std::string_view(record.name).substr(0, 12);
  if (start.find("nccl") != std::string_view::npos || start.find("rccl") != std::string_view::npos) {
    if (record.name.find("Broadcast") != std::string::npos) events.broadcast_waits.push_back(span_of(record));
    if (record.name.find("AllReduce") != std::string::npos) events.allreduce_ends.push_back(span_of(record).end);
    return true;
  }
  if (!correlation) return false;
  const Events::Span span = span_of(record);
  if (is_launch) {
    events.launches.push_back({span.begin, 0, static_cast<std::uint32_t>(*correlation), span.thread});
  } else {
    events.device_work.push_back({span.end, static_cast<std::uint32_t>(*correlation)});
  }
  return true;
}

}  // namespace gradsync::cli
