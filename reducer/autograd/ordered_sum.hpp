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
  /// Reserves one more term and returns its number. All terms must be reserved before the first is added.
  std::size_t expect() { return terms_++; }

  /// Adds the term with this number, on the current stream. `node` is named in errors.
  void add(std::size_t number, std::optional<Tensor> term, const Node& node, DeviceContexts& devices) {
    // This is where the node's stream is made to wait for the gradient's.
    if (term) devices.to_current_stream(*term);
    std::size_t first = number;
    for (std::size_t width = 1; width < terms_; first &= ~width, width *= 2) {
      const std::size_t sibling_first = first ^ width;
      if (sibling_first >= terms_) continue;
      const auto sibling = partial_sums_.extract({sibling_first, width});
      if (sibling.empty()) {
        partial_sums_.emplace(std::pair(first, width), std::move(term));
        return;
      }
      std::optional<Tensor>& other = sibling.mapped();
      if (sibling_first < first) term.swap(other);
      if (other) accumulate(term, std::move(*other), node, devices);
    }
    total_ = std::move(term);
  }

  /// Returns the sum after all terms have been added. It is absent if every term was absent.
  std::optional<Tensor> take() { return std::move(total_); }

 private:
  std::size_t terms_ = 0;
  /// The sums of finished subtrees, keyed by their first term's number and the width of a full subtree at their level.
  std::map<std::pair<std::size_t, std::size_t>, std::optional<Tensor>> partial_sums_;
  std::optional<Tensor> total_;
};

}  // namespace gradsync::detail::remote
