#pragma once

#include <utility>
#include <vector>

#include <gradsync/stream.hpp>

namespace gradsync::detail {

using CurrentStreams = std::vector<std::pair<Device, Stream>>;

/// This thread's. A device that is not among them has the default stream.
CurrentStreams& current_streams();

}  // namespace gradsync::detail
