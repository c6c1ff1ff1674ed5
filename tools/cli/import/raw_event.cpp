// Which of PyTorch's events mean what.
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
    throw BadInput(fmt::format("the event {:?} has no proper time: its \"{}\" is {:?}", record.name.substr(0, 100),
                               std::abs(begin) < 1e19 ? "dur" : "ts",
                               (std::abs(begin) < 1e19 ? record.duration : record.time).substr(0, 40)));
  }
  return {begin, begin + std::max(duration, 0.0), static_cast<std::uint32_t>(std::hash<std::string>()(record.thread))};
}

/// In the order of `DType`.
constexpr std::array<std::string_view, 4> kFloatingTypes{"double", "float", "c10::Half", "c10::BFloat16"};

/// An execution trace writes `Tensor(float)` for a profile's `float`.
std::string_view element_type(std::string_view type) {
  return type.starts_with("Tensor(") && type.ends_with(')') ? type.substr(7, type.size() - 8) : type;
}

bool is_floating_tensor(std::string_view type) { return std::ranges::count(kFloatingTypes, element_type(type)) > 0; }

/// Nothing if the input is no tensor, as for a parameter that got no gradient.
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
    throw BadInput(R"(a gradient's shape, in "Input Dims", has something other than whole numbers from 0 up)");
  }
  events.hooks.push_back(span_with_kind(record, *dtype, kinds));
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

bool keep_communication(const Record& record, Events& events) {
  const std::string_view name = record.name;
  const bool is_nccl = name.starts_with("nccl:");
  if (is_nccl) events.nccl_calls.push_back({span_of(record), collective_in(name)});
  if (name == "gloo:broadcast") {
    events.broadcast_waits.push_back(span_of(record));
    return true;
  }
  if (!is_one_of(name, {"nccl:all_reduce", "gloo:all_reduce", "c10d::allreduce_"})) return is_nccl;
  // The last is where the host asks for one of the other two, so its elements are not counted again.
  double elements = record.has_shape && !name.starts_with("c10d") ? 1 : 0;
  for (const std::int64_t extent : record.shape) elements *= static_cast<double>(extent);
  events.allreduces.push_back({span_of(record).begin, elements, element_type(record.type) == "int"});
  if (name.starts_with("gloo")) events.allreduce_ends.push_back(span_of(record).end);
  return true;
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
  } else if (name.starts_with("FullyShardedDataParallel.") || name.starts_with("FSDP::")) {
    events.is_fsdp = true;
  } else if (name == "CheckpointFunction") {
    if (const auto sequence = whole_number_in(record.sequence))
      events.checkpoint_inputs[*sequence] = record.floating_tensors;
  } else if (name == "CheckpointFunctionBackward") {
    events.checkpoints.push_back({span_of(record), whole_number_in(record.sequence)});
  } else if (name == "aten::detach" && is_floating_tensor(record.type)) {
    events.detached.push_back(span_with_kind(record, dtype_of(record.type).value_or(DType::f32), kinds));
  } else {
    return keep_communication(record, events);
  }
  return true;
}

bool is_nccl_kernel(const Record& record) {
  const std::string_view start = std::string_view(record.name).substr(0, 12);
  const auto has = [&](std::string_view word) { return start.find(word) != std::string_view::npos; };
  return has("nccl") || has("rccl") || has("msccl") || !record.collective.empty();
}

}  // namespace

void Record::add_type(std::string_view input_type) {
  if (!std::exchange(has_type, true)) type = input_type;
  if (is_floating_tensor(input_type)) ++floating_tensors;
}

std::optional<std::int64_t> whole_number_in(std::string_view text) {
  if (const auto plain = number_in<std::int64_t>(text)) return plain;
  const double value = number_in<double>(text).value_or(NAN);
  if (value != std::floor(value) || std::abs(value) > 0x1p53) return std::nullopt;
  return static_cast<std::int64_t>(value);
}

bool keep(const Record& record, Events& events, TensorKinds& kinds) {
  if (events.is_execution_trace) return keep_operator(record, events, kinds);
  if (record.phase != "X" || record.category == "gpu_user_annotation") return false;
  const bool is_launch = is_one_of(record.category, {"cuda_runtime", "cuda_driver", "Runtime"});
  if (!is_launch && !is_one_of(record.category, {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"})) {
    return keep_operator(record, events, kinds);
  }
  const std::optional<std::int64_t> whole_correlation = whole_number_in(record.correlation);
  const auto correlation = static_cast<std::uint32_t>(whole_correlation.value_or(0));
  const bool is_nccl = !is_launch && is_nccl_kernel(record);
  if (!whole_correlation && !is_nccl) return false;
  const Events::Span span = span_of(record);
  const Events::DeviceWork work{span.begin, span.end, correlation, span.thread};
  if (is_launch) {
    events.launches.push_back({span.begin, static_cast<float>(span.end - span.begin), correlation, span.thread});
  } else if (is_nccl) {
    const bool is_labelled = !record.collective.empty();
    events.nccl_kernels.push_back({work, collective_in(is_labelled ? record.collective : record.name), is_labelled});
  } else {
    events.device_work.push_back(work);
  }
  return true;
}

}  // namespace gradsync::cli
