#include "reducer/window.hpp"

#include <algorithm>
#include <utility>

namespace gradsync::detail {

Window::Window(const Model& model) : model_(model), entries_(model.size()) { order_.reserve(model.size()); }

void Window::reset() {
  std::ranges::fill(entries_, Entry{});
  begin_pass();
}

void Window::begin_pass() {
  for (Entry& entry : entries_) entry = {.used = entry.used, .given = entry.given};
  order_.clear();
  any_fired_ = false;
}

Window::Firing Window::fire(ParameterId id, void* given) {
  Entry& entry = entries_[id];
  if (entry.settled) return entry.fired == 0 ? Firing::declared_unused : Firing::one_too_many;
  any_fired_ = true;
  entry.used = true;
  entry.given = given;
  if (++entry.fired != model_[id].hooks) return Firing::more_to_come;
  entry.settled = true;
  order_.push_back(id);
  return Firing::last;
}

bool Window::declare_unused(ParameterId id) { return !std::exchange(entries_[id].settled, true); }

}  // namespace gradsync::detail
