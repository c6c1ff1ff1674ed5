#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "reducer/storage/gradient_store.hpp"

namespace gradsync::detail {

/// Counts the hooks of the current pass, and remembers which parameters were used in the *window*: the passes since
/// the last reduction.
class Window {
 public:
  enum class HookResult : std::uint8_t { more_to_come, last, one_too_many, declared_unused };

  explicit Window(const ParameterTable& table) : entries_(table.size()) {
    for (ParameterId id = 0; id < table.size(); ++id) entries_[id].hooks = table[id].hooks;
    order_.reserve(table.size());
  }

  /// Starts a new window, and its first pass.
  void reset() {
    for (Entry& entry : entries_) entry = {.hooks = entry.hooks};
    begin_pass();
  }

  void begin_pass() {
    for (Entry& entry : entries_) entry = {.hooks = entry.hooks, .used = entry.used, .user_data = entry.user_data};
    order_.clear();
    any_fired_ = false;
  }

  /// Counts one hook. With staged storage, `user_data` is the gradient that the caller passed.
  [[gnu::hot]] HookResult fire(ParameterId id, void* user_data) {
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

  /// Returns false if the parameter was already complete in this pass.
  bool declare_unused(ParameterId id) { return !std::exchange(entries_[id].complete, true); }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] bool fired_in_pass(ParameterId id) const { return entries_[id].fired > 0; }
  [[nodiscard]] bool any_fired_in_pass() const { return any_fired_; }
  /// Whether no more hooks are expected for it in this pass.
  [[nodiscard]] bool complete(ParameterId id) const { return entries_[id].complete; }
  [[nodiscard]] bool used(ParameterId id) const { return entries_[id].used; }
  [[nodiscard]] LocalGradient local(ParameterId id) const { return {entries_[id].used, entries_[id].user_data}; }
  /// The parameters whose last hook has fired in this pass, in that order.
  [[nodiscard]] const std::vector<ParameterId>& order() const { return order_; }

 private:
  struct Entry {
    std::int64_t fired = 0;
    int hooks = 0;
    bool complete = false;
    bool used = false;
    void* user_data = nullptr;
  };

  std::vector<Entry> entries_;
  std::vector<ParameterId> order_;
  bool any_fired_ = false;
};

}  // namespace gradsync::detail
