#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include <gradsync/nccl.hpp>

#include "comm/health/side_channel.hpp"
#include "comm/nccl/communicator.hpp"
#include "comm/nccl/tuning.hpp"

namespace gradsync::detail::nccl {

/// Checks the options, and rejects a device that does not exist.
Context make_context(std::string_view call, int rank, int size, const NcclOptions& options);

/// Collective. Starts the monitor on `channel`, which may be null, and then calls `connect` to get the communicator.
ProcessGroup start_group(Context context, std::unique_ptr<SideChannel> channel,
                         const std::function<std::shared_ptr<Communicator>(const Context&)>& connect,
                         const Tuning& tuning);

}  // namespace gradsync::detail::nccl
