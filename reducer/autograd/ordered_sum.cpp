#include "reducer/autograd/ordered_sum.hpp"

namespace gradsync::detail::remote {

void OrderedSum::add(std::size_t number, std::optional<Tensor> term, const Node& node, DeviceContexts& devices) {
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

}  // namespace gradsync::detail::remote
