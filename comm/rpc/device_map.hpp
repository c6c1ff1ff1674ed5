#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include <gradsync/rpc.hpp>

#include "comm/base/buffer.hpp"
#include "comm/base/reject.hpp"

namespace gradsync::detail::remote {

/// Rejects a map that is too long, has an invalid target, or has a device twice as a source or as a target.
inline void require_reversible(const rpc::DeviceMap& map) {
  constexpr std::size_t kMaxPairs = 256;
  if (map.size() > kMaxPairs) reject("a device map has {} pairs, more than the limit of {}", map.size(), kMaxPairs);
  for (auto pair = map.begin(); pair != map.end(); ++pair) {
    if (pair->to.index() < 0) reject("the device map leads to {}", describe(pair->to));
    for (auto earlier = map.begin(); earlier != pair; ++earlier) {
      if (earlier->from == pair->from) reject("the device map has two pairs for {}", describe(pair->from));
      if (earlier->to != pair->to) continue;
      reject("the device map cannot be reversed: both {} and {} go to {}", describe(earlier->from),
             describe(pair->from), describe(pair->to));
    }
  }
}

inline rpc::DeviceMap reversed(rpc::DeviceMap map) {
  for (rpc::DevicePair& pair : map) std::swap(pair.from, pair.to);
  return map;
}

/// Returns the device on which a tensor from `device` arrives, or nothing if the map has no entry for it.
inline std::optional<Device> destination(const rpc::DeviceMap& map, Device device) {
  if (const auto pair = std::ranges::find(map, device, &rpc::DevicePair::from); pair != map.end()) return pair->to;
  if (device.is_host() && std::ranges::count(map, device, &rpc::DevicePair::to) == 0) return device;
  return std::nullopt;
}

}  // namespace gradsync::detail::remote
