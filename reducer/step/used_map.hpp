#pragma once

#include <cstdint>
#include <vector>

#include "comm/group/host_exchange.hpp"
#include "reducer/step/window.hpp"

namespace gradsync::detail {

/// Finds which parameters any rank used in a window, like DDP's local used map. It needs `find_unused_parameters`.
class UsedMap {
 public:
  /// Collective.
  UsedMap(Backend& backend, std::size_t parameter_count) {
    // How many steps the host may be ahead before `finish` waits for the device.
    constexpr std::size_t kMaps = 4;
    for (std::size_t i = 0; i < kMaps; ++i) maps_.emplace_back(backend, parameter_count, DType::u8);
  }

  /// Waits until the map that `send` will write next is no longer in use.
  void await_free_map() { maps_[(current_ + 1) % maps_.size()].values<std::uint8_t>(); }
  Ticket send(const Window& window, std::int64_t step) {
    current_ = (current_ + 1) % maps_.size();
    const auto flags = maps_[current_].values<std::uint8_t>();
    for (ParameterId id = 0; id < flags.size(); ++id) flags[id] = window.used(id) ? 1 : 0;
    return maps_[current_].reduce({.what = "the used map", .step = step});
  }

  /// Waits for the last `send`, and returns whether any rank used the parameter.
  bool used_anywhere(ParameterId id) { return maps_[current_].values<std::uint8_t>()[id] != 0; }

 private:
  /// The maps rotate, because a host that runs ahead of its GPU writes one before the GPU has read the previous one.
  std::vector<HostExchange> maps_;
  std::size_t current_ = 0;
};

}  // namespace gradsync::detail
