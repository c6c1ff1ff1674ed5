#pragma once

#include <memory>
#include <string_view>

#include <gradsync/nccl.hpp>

#include "comm/nccl/launcher.hpp"

namespace gradsync::detail::nccl {

/// Checks the options, and refuses a device that does not exist.
Context make_context(std::string_view call, int rank, int size, const NcclOptions& options);

/// Collective. Takes over a ready communicator.
std::shared_ptr<Backend> make_backend(const Context& context, std::shared_ptr<Communicator> communicator,
                                      const Tuning& tuning = {});

ProcessGroup make_group(const Store& store, int rank, int size, const NcclOptions& options, const Tuning& tuning);

}  // namespace gradsync::detail::nccl
