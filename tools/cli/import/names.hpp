#pragma once

#include <algorithm>
#include <map>

#include "tools/cli/import/events.hpp"

namespace gradsync::cli {

/// Gives each label's name to the last hook that began before it on its thread.
inline void name_hooks(Events& events, TensorKinds& kinds) {
  std::ranges::stable_sort(events.hooks, {}, &Events::Span::begin);
  std::vector<const Tensor*> tensors(kinds.size());
  for (const auto& [tensor, kind] : kinds) tensors[kind] = &tensor;
  for (const Events::Label& label : events.labels) {
    const auto after = std::ranges::upper_bound(events.hooks, label.span.begin, {}, &Events::Span::begin);
    const auto hook =
        std::ranges::find(std::reverse_iterator(after), events.hooks.rend(), label.span.thread, &Events::Span::thread);
    if (hook == events.hooks.rend() || hook->kind >= tensors.size() || !tensors[hook->kind]->name.empty()) continue;
    const Tensor named{tensors[hook->kind]->shape, tensors[hook->kind]->dtype, label.name};
    hook->kind = kinds.try_emplace(named, static_cast<std::uint32_t>(kinds.size())).first->second;
  }
}

}  // namespace gradsync::cli
