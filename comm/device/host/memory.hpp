#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "comm/group/operation.hpp"

namespace gradsync::detail::host {

/// Zeroed private memory that starts on a page. Its pages cost nothing until they are used.
std::shared_ptr<void> allocate(std::size_t size_bytes);

void copy_segments(std::span<const Segment> segments, DType dtype);

/// See `kernels::digest_term`.
std::uint64_t digest(const Buffer& buffer);

}  // namespace gradsync::detail::host
