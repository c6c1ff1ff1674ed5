#pragma once

#include <cstddef>

namespace gradsync::detail::host {

/// Copies with non-temporal stores, which do not first read the destination into the cache. That takes a third less
/// time for a large gradient, whose place in the arena has left the cache since the last step.
void stream_copy(void* to, const void* from, std::size_t size_bytes);

}  // namespace gradsync::detail::host
