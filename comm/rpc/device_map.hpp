#pragma once

#include <optional>

#include <gradsync/rpc.hpp>

namespace gradsync::detail::remote {

/// Rejects a map that has a device twice on one side.
void require_reversible(const rpc::DeviceMap& map);
rpc::DeviceMap reversed(rpc::DeviceMap map);
/// Where a tensor on `device` arrives, or nothing if the map does not say.
std::optional<Device> destination(const rpc::DeviceMap& map, Device device);

}  // namespace gradsync::detail::remote
