#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include <gradsync/stream.hpp>

namespace gradsync::detail {

using CurrentStreams = std::vector<std::pair<Device, Stream>>;

/// Returns this thread's current stream for each device. A device that is not listed uses the default stream.
CurrentStreams& current_streams();

inline Stream stream_or_current(const std::optional<Stream>& named, Device device) {
  return named ? *named : current_stream(device);
}

/// Whether this is `cudaStreamPerThread`, the one handle that means a different stream on each thread.
inline bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream.handle()) == 2; }

}  // namespace gradsync::detail
