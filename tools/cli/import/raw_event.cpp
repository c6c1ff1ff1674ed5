// Classifies PyTorch's profiler events by name and category.
#include "tools/cli/import/raw_event.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "tools/cli/common/exit_status.hpp"

namespace gradsync::cli {
namespace {

constexpr std::size_t kMaxKinds = 500'000;

template <class Number>
std::optional<Number> parse_as(std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

Events::Span span_of(const RawEvent& event) {
  const double begin = parse_as<double>(event.time).value_or(NAN);
  const double duration = event.duration.empty() ? 0 : parse_as<double>(event.duration).value_or(NAN);
  if (!(std::abs(begin) < 1e19) || !(std::abs(duration) < 1e19)) {
    throw BadInput(fmt::format("the event {:?} has no proper time: its \"{}\" is {:?}", event.name.substr(0, 100),
                               std::abs(begin) < 1e19 ? "dur" : "ts",
                               (std::abs(begin) < 1e19 ? event.duration : event.time).substr(0, 40)));
  }
  return {begin, begin + std::max(duration, 0.0), static_cast<std::uint32_t>(std::hash<std::string>()(event.thread))};
}

/// In the order of `DType`.
constexpr std::array<std::string_view, 4> kFloatingTypes{"double", "float", "c10::Half", "c10::BFloat16"};

/// An execution trace writes `Tensor(float)` for a profile's `float`.
std::string_view element_type(std::string_view type) {
  return type.starts_with("Tensor(") && type.ends_with(')') ? type.substr(7, type.size() - 8) : type;
}

bool is_floating_tensor(std::string_view type) { return std::ranges::count(kFloatingTypes, element_type(type)) > 0; }

/// Returns nothing if the input is not a tensor, as for a parameter that got no gradient.
std::optional<DType> dtype_of(std::string_view type) {
  type = element_type(type);
  if (type.empty() || type == "None" || type.starts_with("nullptr")) return std::nullopt;
  const auto* found = std::ranges::find(kFloatingTypes, type);
  if (found == kFloatingTypes.end()) {
    throw BadInput(
        fmt::format("a gradient has the type {:?}, but gradsync takes only real floating-point ones of 16 to 64 bits",
                    type.substr(0, 100)));
  }
  return static_cast<DType>(found - kFloatingTypes.begin());
}

Events::Span span_with_kind(const RawEvent& event, DType dtype, TensorKinds& kinds) {
  Events::Span span = span_of(event);
  span.kind = kinds.try_emplace({event.shape, dtype}, static_cast<std::uint32_t>(kinds.size())).first->second;
  if (kinds.size() > kMaxKinds) throw BadInput(fmt::format("there are more shapes than the limit of {}", kMaxKinds));
  return span;
}

void keep_hook(const RawEvent& event, Events& events, TensorKinds& kinds) {
  if (!event.has_shape || !event.has_type) {
    ++events.hooks_without_shape;
    return;
  }
  const std::optional<DType> dtype = dtype_of(event.type);
  if (!dtype) return;
  if (std::ranges::any_of(event.shape, [](std::int64_t extent) { return extent < 0; })) {
    throw BadInput(R"(a gradient's shape, in "Input Dims", has something other than whole numbers from 0 up)");
  }
  events.hooks.push_back(span_with_kind(event, *dtype, kinds));
}

/// PyTorch and NCCL spell each collective in several ways, such as `all_reduce`, `allreduce_coalesced` and `AllReduce`.
Events::Collective collective_in(std::string_view name) {
  std::string letters;
  for (const unsigned char c : name.substr(0, name.find('('))) {
    if (c != '_') letters += static_cast<char>(std::tolower(c));
  }
  const auto has = [&](std::string_view word) { return letters.find(word) != std::string::npos; };
  if (has("allreduce")) return Events::Collective::allreduce;
  if (has("reducescatter")) return Events::Collective::reduce_scatter;
  return has("broadcast") ? Events::Collective::broadcast : Events::Collective::other;
}

bool keep_communication(const RawEvent& event, Events& events) {
  const std::string_view name = event.name;
  const bool is_nccl = name.starts_with("nccl:");
  if (is_nccl) events.nccl_calls.push_back({span_of(event), collective_in(name)});
  if (name == "gloo:broadcast") {
    events.broadcast_waits.push_back(span_of(event));
    return true;
  }
  if (!is_one_of(name, {"nccl:all_reduce", "gloo:all_reduce", "c10d::allreduce_"})) return is_nccl;
  // c10d::allreduce_ wraps one of the other two events, so its elements are not counted again.
  double elements = event.has_shape && !name.starts_with("c10d") ? 1 : 0;
  for (const std::int64_t extent : event.shape) elements *= static_cast<double>(extent);
  events.allreduces.push_back({span_of(event).begin, elements, element_type(event.type) == "int"});
  if (name.starts_with("gloo")) events.allreduce_ends.push_back(span_of(event).end);
  return true;
}

bool keep_operator(const RawEvent& event, Events& events, TensorKinds& kinds) {
  const std::string_view name = event.name;
  if (name == "torch::autograd::AccumulateGrad") {
    keep_hook(event, events, kinds);
  } else if (name.starts_with("autograd::engine::evaluate_function")) {
    events.nodes.push_back(span_of(event));
  } else if (constexpr std::string_view kLabel = "gradient of "; name.starts_with(kLabel)) {
    events.labels.push_back({span_of(event), std::string(name.substr(kLabel.size()))});
  } else if (name.starts_with("ProfilerStep#")) {
    const Events::Span span = span_of(event);
    events.steps.push_back({span.begin, span.end, parse_as<std::int64_t>(name.substr(13)).value_or(0)});
  } else if (name.starts_with("Optimizer.step#")) {
    events.optimizer_ends.push_back(span_of(event).end);
  } else if (is_one_of(name, {"DistributedDataParallel.forward", "aten::ones_like"})) {
    events.pass_marks.push_back(span_of(event).begin);
  } else if (name.starts_with("FullyShardedDataParallel.") || name.starts_with("FSDP::")) {
    events.is_fsdp = true;
  } else if (name == "CheckpointFunction") {
    if (const auto sequence = parse_integer(event.sequence))
      events.checkpoint_inputs[*sequence] = event.floating_tensors;
  } else if (name == "CheckpointFunctionBackward") {
    events.checkpoints.push_back({span_of(event), parse_integer(event.sequence)});
  } else if (name == "aten::detach" && is_floating_tensor(event.type)) {
    events.detached.push_back(span_with_kind(event, dtype_of(event.type).value_or(DType::f32), kinds));
  } else {
    return keep_communication(event, events);
  }
  return true;
}

bool is_nccl_kernel(const RawEvent& event) {
  const std::string_view start = std::string_view(event.name).substr(0, 12);
  const auto has = [&](std::string_view word) { return start.find(word) != std::string_view::npos; };
  return has("nccl") || has("rccl") || has("msccl") || !event.collective.empty();
}

}  // namespace

void RawEvent::add_type(std::string_view input_type) {
  if (!std::exchange(has_type, true)) type = input_type;
  if (is_floating_tensor(input_type)) ++floating_tensors;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  if (const auto plain = parse_as<std::int64_t>(text)) return plain;
  const double value = parse_as<double>(text).value_or(NAN);
  if (value != std::floor(value) || std::abs(value) > 0x1p53) return std::nullopt;
  return static_cast<std::int64_t>(value);
}

bool keep_event(const RawEvent& event, Events& events, TensorKinds& kinds) {
  if (events.is_execution_trace) return keep_operator(event, events, kinds);
  if (event.phase != "X" || event.category == "gpu_user_annotation") return false;
  const bool is_launch = is_one_of(event.category, {"cuda_runtime", "cuda_driver", "Runtime"});
  if (!is_launch && !is_one_of(event.category, {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"})) {
    return keep_operator(event, events, kinds);
  }
  const std::optional<std::int64_t> whole_correlation = parse_integer(event.correlation);
  const auto correlation = static_cast<std::uint32_t>(whole_correlation.value_or(0));
  const bool is_nccl = !is_launch && is_nccl_kernel(event);
  if (!whole_correlation && !is_nccl) return false;
  const Events::Span span = span_of(event);
  const Events::DeviceWork work{span.begin, span.end, correlation, span.thread};
  if (is_launch) {
    events.launches.push_back({span.begin, static_cast<float>(span.end - span.begin), correlation, span.thread});
  } else if (is_nccl) {
    const bool is_labelled = !event.collective.empty();
    events.nccl_kernels.push_back({work, collective_in(is_labelled ? event.collective : event.name), is_labelled});
  } else {
    events.device_work.push_back(work);
  }
  return true;
}

}  // namespace gradsync::cli
