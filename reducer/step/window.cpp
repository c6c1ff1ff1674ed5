#include "reducer/step/window.hpp"

#include <utility>

namespace gradsync::detail {

Window::Window(const Model& model) : entries_(model.size()) {
  for (ParameterId id = 0; id < model.size(); ++id) entries_[id].hooks = model[id].hooks;
  order_.reserve(model.size());
}

void Window::reset() {
  for (Entry& entry : entries_) entry = {.hooks = entry.hooks};
  begin_pass();
}

void Window::begin_pass() {
  for (Entry& entry : entries_) entry = {.hooks = entry.hooks, .used = entry.used, .given = entry.given};
  order_.clear();
  any_fired_ = false;
}

[[gnu::hot]] Window::Firing Window::fire(ParameterId id, void* given) {
  Entry& entry = entries_[id];
  if (entry.settled) return entry.fired == 0 ? Firing::declared_unused : Firing::one_too_many;
  any_fired_ = true;
  entry.used = true;
  entry.given = given;
  if (++entry.fired != entry.hooks) return Firing::more_to_come;
  entry.settled = true;
  order_.push_back(id);
  return Firing::last;
}

bool Window::declare_unused(ParameterId id) { return !std::exchange(entries_[id].settled, true); }

}  // namespace gradsync::detail
