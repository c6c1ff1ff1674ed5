#pragma once

#include "comm/bootstrap/launcher.hpp"

namespace gradsync::detail {

/// Returns the store at `location`, as the context's rank. If rank 0 is to serve it, it does so from now until its
/// process ends, so that `init` can be called again. An error fails the context's group.
Store open_store(const StoreLocation& location, const Launch& launch, const Context& context);

}  // namespace gradsync::detail
