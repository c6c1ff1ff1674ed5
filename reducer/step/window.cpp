#include "reducer/step/window.hpp"

#include <utility>

namespace gradsync::detail {

Window::Window(const ParameterTable& table) : entries_(table.size()) {
  for (ParameterId id = 0; id < table.size(); ++id) entries_[id].hooks = table[id].hooks;
  order_.reserve(table.size());
}

void Window::reset() {
  for (Entry& entry : entries_) entry = {.hooks = entry.hooks};
  begin_pass();
}

void Window::begin_pass() {
  for (Entry& entry : entries_) entry = {.hooks = entry.hooks, .used = entry.used, .user_data = entry.user_data};
  order_.clear();
  any_fired_ = false;
}

[[gnu::hot]] Window::HookResult Window::fire(ParameterId id, void* user_data) {
  Entry& entry = entries_[id];
  if (entry.complete) return entry.fired == 0 ? HookResult::declared_unused : HookResult::one_too_many;
  any_fired_ = true;
  entry.used = true;
  entry.user_data = user_data;
  if (++entry.fired != entry.hooks) return HookResult::more_to_come;
  entry.complete = true;
  order_.push_back(id);
  return HookResult::last;
}

bool Window::declare_unused(ParameterId id) { return !std::exchange(entries_[id].complete, true); }

}  // namespace gradsync::detail
