#pragma once

#include <vector>

#include "comm/device/host/reduce.hpp"
#include "comm/host/transport.hpp"

namespace gradsync::detail::host {

/// A reduction cut in two: one of each host's terms, which applies the weights, and one of the hosts' sums.
struct TwoLevels {
  /// A host's sum stays in the wide type, unless the caller has `narrowed` the terms to save traffic.
  static DType sum_type(const Reduction& whole, bool narrowed) {
    return whole.op <= ReduceOp::mean && !narrowed ? wide_type(whole.from) : whole.from;
  }

  /// The weights of `whole` are indexed by rank. The result refers to `local_weights`, which receives this host's.
  static TwoLevels of(const Reduction& whole, bool narrowed, const Hosts& hosts, std::vector<double>& local_weights) {
    local_weights.clear();
    for (const int rank : hosts.local_ranks()) {
      if (!whole.weights.empty()) local_weights.push_back(whole.weights[static_cast<std::size_t>(rank)]);
    }
    const DType sums = sum_type(whole, narrowed);
    // A narrow wire type could overflow on a host's sum, so the division for the mean is done before sending.
    const double early = narrowed ? whole.divisor : 1;
    return {{.from = whole.from, .to = sums, .op = whole.op, .divisor = early, .weights = local_weights},
            {.from = sums, .to = whole.to, .op = whole.op, .divisor = whole.divisor / early, .scale = whole.scale}};
  }

  Reduction within_host;
  Reduction across_hosts;
};

}  // namespace gradsync::detail::host
