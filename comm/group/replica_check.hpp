#pragma once

#include <optional>

#include "comm/group/host_exchange.hpp"

namespace gradsync::detail {

/// Compares buffers across the ranks by their digests, so that only a few bytes of each travel.
class ReplicaCheck {
 public:
  /// Collective.
  explicit ReplicaCheck(Backend& backend);

  /// Collective and blocking. The first call on a backend creates the `ReplicaCheck` that later calls reuse.
  static std::optional<Divergence> run(Backend& backend, std::span<const Buffer> buffers, Device device);

 private:
  std::optional<Divergence> compare(std::span<const Buffer> buffers, Device device);
  /// Returns the index of the first value in `own` that differs between ranks.
  std::optional<std::size_t> first_difference(std::span<const std::uint64_t> own);
  std::vector<int> minority_ranks(std::uint64_t own);

  Backend& backend_;
  std::shared_ptr<void> digests_;
  HostExchange extremes_;
  HostExchange all_values_;
};

}  // namespace gradsync::detail
