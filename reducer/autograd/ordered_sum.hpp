#pragma once

#include <map>
#include <optional>

#include "reducer/autograd/nodes.hpp"

namespace gradsync::detail::remote {

/// Sums numbered gradients with the same rounding in whatever order they arrive.
///
/// The terms are the leaves of a binary tree: 0 is added to 1, 2 to 3, then those two sums, and so on. A partial sum is
/// kept only until its sibling is there, so terms that arrive in rising or falling order take logarithmic memory.
class OrderedSum {
 public:
  /// Returns the number of one more term. All are announced before the first is added.
  std::size_t expect() { return terms_++; }
  /// Adds on the current stream. `node` is named in errors.
  void add(std::size_t number, std::optional<Tensor> term, const Node& node, DeviceContexts& devices);
  /// Once all terms are added. The sum is absent if they all were.
  std::optional<Tensor> take() { return std::move(total_); }

 private:
  std::size_t terms_ = 0;
  /// By the number of their first term, and how many terms a full subtree at their level has.
  std::map<std::pair<std::size_t, std::size_t>, std::optional<Tensor>> partial_sums_;
  std::optional<Tensor> total_;
};

}  // namespace gradsync::detail::remote
