#include "reducer/step/used_map.hpp"

namespace gradsync::detail {

UsedMap::UsedMap(Backend& backend, std::size_t parameter_count) {
  // How many steps the host may be ahead before `finish` waits for the device.
  constexpr std::size_t kMaps = 4;
  for (std::size_t i = 0; i < kMaps; ++i) maps_.emplace_back(backend, parameter_count, DType::u8);
}

Ticket UsedMap::send(const Window& window, std::int64_t step) {
  current_ = (current_ + 1) % maps_.size();
  const auto flags = maps_[current_].values<std::uint8_t>();
  for (ParameterId id = 0; id < flags.size(); ++id) flags[id] = window.used(id) ? 1 : 0;
  return maps_[current_].reduce({.what = "the used map", .step = step});
}

bool UsedMap::used_anywhere(ParameterId id) { return maps_[current_].values<std::uint8_t>()[id] != 0; }

}  // namespace gradsync::detail
