#include "reducer/buckets/parameter_table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"

namespace gradsync {

// At 8 bytes an element this is half of a 48-bit address space, so no size computed from it can overflow.
constexpr std::size_t kMostElements = std::size_t{1} << 44;

std::size_t element_count(const Parameter& parameter) {
  if (std::ranges::any_of(parameter.shape, [](std::int64_t extent) { return extent < 0; })) {
    detail::reject("{:?} has a negative dimension", parameter.name);
  }
  if (std::ranges::find(parameter.shape, 0) != parameter.shape.end()) return 0;
  std::size_t count = 1;
  for (const std::int64_t extent : parameter.shape) {
    if (static_cast<std::size_t>(extent) > kMostElements / count) {
      detail::reject("{:?} has more than 2^44 elements", parameter.name);
    }
    count *= static_cast<std::size_t>(extent);
  }
  return count;
}

std::string_view name_of(Storage storage) {
  static constexpr std::array kNames{"views", "inplace", "staged"};
  if (storage > Storage::staged) detail::reject("{} is not a Storage", static_cast<int>(storage));
  return kNames.at(static_cast<std::size_t>(storage));
}

namespace detail {

ParameterTable::ParameterTable(std::vector<Parameter> parameters) : parameters_(std::move(parameters)) {
  std::size_t total = 0;
  for (ParameterId id = 0; id < size(); ++id) {
    const Parameter& parameter = parameters_[id];
    if (!is_floating(parameter.dtype)) {
      reject("Reducer: {} is {}, but gradients are f64, f32, f16 or bf16", quoted(id), name_of(parameter.dtype));
    }
    if (parameter.hooks < 1 && parameter.hooks != kUnknownHooks) {
      reject("Reducer: {} has {} hooks; it needs at least 1, or kUnknownHooks", quoted(id), parameter.hooks);
    }
    const std::size_t count = element_count(parameter);
    if (is_sparse(id)) {
      if (parameter.shape.empty() || count == 0)
        reject("Reducer: {} is sparse, but its shape has no rows of elements", quoted(id));
      if (parameter.sparse_rows > kMostElements / (count / static_cast<std::size_t>(parameter.shape[0]))) {
        reject("Reducer: the {} `sparse_rows` of {} have more than 2^44 elements", parameter.sparse_rows, quoted(id));
      }
      any_sparse_ = true;
    }
    counts_.push_back(is_sparse(id) ? 0 : count);
    total += count;
    if (total > kMostElements) reject("Reducer: the parameters have more than 2^44 elements together");
  }
}

std::string ParameterTable::quoted(ParameterId id) const {
  return parameters_[id].name.empty() ? fmt::format("parameter {}", id) : fmt::format("{:?}", parameters_[id].name);
}

void ParameterTable::check_dense(const char* call, ParameterId id) const {
  check_id(call, id);
  if (is_sparse(id))
    reject("{}: {} is sparse, so it has no dense gradient; `Step::rows` gives its result", call, quoted(id));
}

void ParameterTable::check_sparse(const char* call, ParameterId id) const {
  check_id(call, id);
  if (!is_sparse(id)) reject("{}: {} is not sparse; see Parameter::sparse_rows", call, quoted(id));
}

void ParameterTable::reject_id(const char* call, ParameterId id) const {
  reject("{}: there is no parameter {}, only {} in all", call, id, size());
}

}  // namespace detail
}  // namespace gradsync
