#pragma once

#include <gradsync/init.hpp>

#include "comm/host/tuning.hpp"

namespace gradsync::detail {

/// `init` with the sizes that tests shrink.
ProcessGroup init(const InitOptions& options, const host::Tuning& tuning);

}  // namespace gradsync::detail
