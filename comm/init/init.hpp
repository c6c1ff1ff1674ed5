#pragma once

#include <gradsync/init.hpp>

#include "comm/health/context.hpp"
#include "comm/host/tuning.hpp"

namespace gradsync::detail {

/// `init` with the sizes that tests shrink.
ProcessGroup init(const InitOptions& options, const host::Tuning& tuning);

/// Returns this rank's place, from the options or else from the launcher.
Launch find_place(const InitOptions& options);

/// Makes the group of one epoch of an elastic job, from the rank, the size and the store of `options`. `on_context` is
/// called before the ranks meet, so that the caller can fail the group at any point.
ProcessGroup init_for_epoch(const InitOptions& options, const std::string& known_host,
                            const std::function<void(const Context&)>& on_context);

}  // namespace gradsync::detail
