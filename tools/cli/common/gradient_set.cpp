#include "tools/cli/common/gradient_set.hpp"

#include <cstring>

namespace gradsync::cli {

GradientSet::GradientSet(const Memory& memory, const std::vector<Parameter>& parameters, Storage storage)
    : memory_(memory), storage_(storage), withheld_(memory.allocate_host((parameters.size() + 1) * kWithheldBytes)) {
  for (const Parameter& parameter : parameters) {
    if (parameter.sparse_rows > 0) {
      entries_.push_back({.gradient = {}, .sparse = RowSet(memory, parameter)});
      continue;
    }
    Entry& entry = entries_.emplace_back(Gradient{nullptr, element_count(parameter), parameter.dtype, memory.device()});
    if (storage == Storage::views) continue;
    entry.owned = memory.allocate(entry.gradient.count * size_of(parameter.dtype));
    entry.gradient.data = entry.owned.get();
  }
}

std::vector<Parameter> GradientSet::declare(std::vector<Parameter> parameters) const {
  if (storage_ == Storage::inplace) {
    for (ParameterId id = 0; id < parameters.size(); ++id) {
      if (!entries_[id].sparse) parameters[id].gradient = entries_[id].gradient;
    }
  }
  return parameters;
}

void GradientSet::attach(const Reducer& reducer) {
  if (storage_ != Storage::views) return;
  for (ParameterId id = 0; id < entries_.size(); ++id) {
    if (!entries_[id].sparse) entries_[id].gradient = reducer.gradient(id);
  }
}

std::size_t GradientSet::withheld_bytes(ParameterId id) const {
  const Gradient& gradient = entries_[id].gradient;
  return std::min(kWithheldBytes, gradient.count * size_of(gradient.dtype));
}

void GradientSet::write(const Addends& addends, bool withhold) {
  memory_.wait();
  for (ParameterId id = 0; id < entries_.size(); ++id) {
    Entry& entry = entries_[id];
    if (entry.sparse) entry.sparse->write(addends[id]);
    if (addends[id].empty() || entry.sparse) continue;
    const auto access = entry.written ? Memory::Access::update : Memory::Access::write;
    memory_.for_each_chunk(entry.gradient, access, [&](const HostChunk& chunk) {
      accumulate(chunk, addends[id], !entry.written);
      if (!withhold || chunk.begin > 0) return;
      std::memcpy(withheld(id), chunk.data, withheld_bytes(id));
      std::memset(chunk.data, 0xFF, withheld_bytes(id));
    });
    entry.written = true;
    entry.firings_left = withhold ? addends[id].size() : 0;
  }
  memory_.wait();
}

HookOptions GradientSet::fire(ParameterId id) {
  Entry& entry = entries_[id];
  if (entry.sparse) return {.rows = entry.sparse->fire()};
  if (entry.firings_left == 1) memory_.copy(entry.gradient.data, withheld(id), withheld_bytes(id));
  if (entry.firings_left > 0) --entry.firings_left;
  return storage_ == Storage::staged ? HookOptions{.gradient = entry.gradient} : HookOptions{};
}

void GradientSet::end_window() {
  for (Entry& entry : entries_) entry.written = false;
}

}  // namespace gradsync::cli
