#pragma once

#include "comm/group/backend.hpp"
#include "comm/host/transport.hpp"
#include "comm/host/tuning.hpp"

namespace gradsync::detail::host {

using MakeTransport = std::function<std::unique_ptr<Transport>()>;

/// Collective. Starts the backend that works in host memory, over any transport. Device memory is copied through pinned
/// memory. An error in `make_transport` fails the group.
std::shared_ptr<Backend> start_backend(const Context& context, const MakeTransport& make_transport,
                                       const Tuning& tuning);

}  // namespace gradsync::detail::host
