#pragma once

#include <memory>

#include <gradsync/store.hpp>

#include "comm/bootstrap/link_channel.hpp"
#include "comm/bootstrap/tcp/address.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail {

inline constexpr const char* kMixedDevices = "some ranks were given a CUDA device, and others the host";

struct ConnectedRanks {
  std::unique_ptr<LinkChannel> channel;
  /// The interface on which this rank is reached.
  tcp::Interface interface;
};

/// Collective. The ranks meet in `store`, which they need no more afterwards, and connect to their neighbours over TCP.
/// `known_host` is a host of the job, or empty; it helps to choose the interface. It fails the group if some ranks'
/// contexts have a CUDA device and others have none.
ConnectedRanks connect_ranks(const Store& store, const std::string& known_host, const Context& context);

}  // namespace gradsync::detail
