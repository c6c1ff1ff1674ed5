#pragma once

#include <gradsync/nccl.hpp>

#include "comm/bootstrap/link_channel.hpp"
#include "comm/health/context.hpp"

namespace gradsync::detail::nccl {

/// Collective. Starts a group whose ranks are connected by `channel`, which becomes its side channel. `context` comes
/// from `make_context`.
ProcessGroup make_group(const Context& context, std::unique_ptr<LinkChannel> channel, const NcclOptions& options);

}  // namespace gradsync::detail::nccl
