// Helpers that convert errors, structs, buffers and handles between C and C++. Each C struct begins with its own
// `size`, so that a program built against an older or newer header keeps working.
#pragma once

#include <gradsync/gradsync.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <gradsync/init.hpp>
#include <gradsync/process_group.hpp>

#include "comm/base/reject.hpp"

// NOLINTBEGIN(readability-identifier-naming): C's names
struct gradsync_group {
  gradsync::ProcessGroup group;
};
struct gradsync_timeout_extension {
  gradsync::TimeoutExtension extension;
};
struct gradsync_work {
  gradsync::Work work;
};
// NOLINTEND(readability-identifier-naming)

namespace gradsync::detail::c_api {

/// Stores the current exception as this thread's last error, and returns its status code.
gradsync_status report_current_exception() noexcept;

template <class Body>
gradsync_status guarded(Body body) noexcept {
  try {
    body();
    return GRADSYNC_OK;
  } catch (...) {
    return report_current_exception();
  }
}

template <class T>
T& non_null(T* pointer, const char* name) {
  if (pointer == nullptr) reject("`{}` is NULL", name);
  return *pointer;
}

template <class T>
std::span<T> non_null(T* first, std::size_t count, const char* name) {
  return {count == 0 ? nullptr : &non_null(first, name), count};
}

inline std::string text_or_empty(const char* text) { return text == nullptr ? "" : text; }

/// Returns a struct's `size`, and rejects one that no release could have. Sizes are multiples of `sizeof(size_t)`.
std::size_t checked_size(const void* sized, const char* name);

/// Copies the caller's struct. Fields that an older header lacks are zero, and fields from a newer one must be zero.
template <class Struct>
Struct read_sized(const Struct* from_caller, const char* name) {
  Struct ours{};
  if (from_caller == nullptr) return ours;
  const std::span bytes(reinterpret_cast<const char*>(from_caller), checked_size(from_caller, name));
  const std::size_t known = std::min(bytes.size(), sizeof(Struct));
  std::memcpy(&ours, from_caller, known);
  const std::size_t unknown_from = [&] {
    if constexpr (requires { ours.reserved; }) return std::min(known, offsetof(Struct, reserved));
    return known;
  }();
  if (std::ranges::any_of(bytes.subspan(unknown_from), [](char byte) { return byte != 0; })) {
    reject("`{}` sets a field that gradsync " GRADSYNC_VERSION " does not have", name);
  }
  return ours;
}

/// Writes as many fields as the caller's struct has, and zeroes those that this release does not know.
template <class Struct>
void write_sized(Struct ours, Struct* output, const char* name) {
  ours.size = checked_size(&non_null(output, name), name);
  std::memset(static_cast<void*>(output), 0, ours.size);
  std::memcpy(output, &ours, std::min(ours.size, sizeof(Struct)));
}

/// Converts a C constant to an `Enum`. `first` is the lowest valid constant, and `last` the highest enumerator.
template <class Enum>
Enum enum_from(std::int32_t value, std::int32_t first, Enum last, const char* name) {
  if (value < first || value - first > static_cast<std::int32_t>(last)) reject("{} is not a valid `{}`", value, name);
  return static_cast<Enum>(value - first);
}

inline DType dtype_from(std::int32_t value, const char* name = "dtype") {
  return enum_from(value, GRADSYNC_F64, DType::i8, name);
}
inline ReduceOp op_from(std::int32_t value, ReduceOp fallback) {
  return value == 0 ? fallback : enum_from(value, GRADSYNC_SUM, ReduceOp::max, "op");
}

InitOptions init_options_from(const gradsync_init_options* from_caller, int device);

/// Converts a C buffer. It is on `device`, the group's device, unless it is marked as host memory.
Buffer buffer_from(const gradsync_buffer& buffer, Device device);
std::vector<Buffer> buffers_from(const gradsync_buffer* buffers, std::size_t count, Device device);

/// Starts an operation with `issue()` and returns its handle in `*work`. If `work` is null, `stream` waits for it.
template <class Issue>
void return_or_wait(gradsync_work** work, void* stream, Issue issue) {
  if (work == nullptr) return issue().wait({Stream(stream)});
  auto handle = std::make_unique<gradsync_work>();
  handle->work = issue();
  *work = handle.release();
}

}  // namespace gradsync::detail::c_api
