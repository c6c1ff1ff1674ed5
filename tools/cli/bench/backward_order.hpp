// `bench trace` and `bench kernels` simplify a trace: each gradient has one hook, in the order of the first pass.
#pragma once

#include <algorithm>
#include <vector>

#include <gradsync/trace.hpp>

namespace gradsync::cli {

inline std::vector<Parameter> with_one_hook(std::vector<Parameter> parameters) {
  for (Parameter& parameter : parameters) parameter.hooks = 1;
  return parameters;
}

/// The parameters, sorted by their last hook in the first pass. Unused ones come at the end.
inline std::vector<ParameterId> backward_order(const Trace& trace) {
  const std::vector<TraceFiring>& ready = trace.passes.front().ready;
  std::vector<std::size_t> position(trace.parameters.size(), ready.size());
  for (std::size_t i = 0; i < ready.size(); ++i) position[ready[i].parameter] = i;
  std::vector<ParameterId> order(position.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = order.size() - 1 - i;
  std::ranges::stable_sort(order, {}, [&](ParameterId id) { return position[id]; });
  return order;
}

}  // namespace gradsync::cli
