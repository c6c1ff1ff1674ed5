#include "reducer/c_api/boundary.hpp"

namespace gradsync::detail::c_api {
namespace {

struct LastError {
  std::string message;
  std::vector<int> culprits;
  /// Set if there was no memory to store the message and the culprits.
  bool out_of_memory = false;
};

thread_local LastError last_error;

gradsync_status set_error(gradsync_status status, const char* message, const std::vector<int>& culprits = {}) noexcept {
  try {
    last_error = {message, culprits};
  } catch (const std::bad_alloc&) {
    last_error = {{}, {}, true};
  }
  return status;
}

}  // namespace

gradsync_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const TimeoutError& error) {
    return set_error(GRADSYNC_TIMEOUT_ERROR, error.what(), error.culprits());
  } catch (const GroupError& error) {
    return set_error(GRADSYNC_GROUP_ERROR, error.what(), error.culprits());
  } catch (const UsageError& error) {
    return set_error(GRADSYNC_USAGE_ERROR, error.what());
  } catch (const FileError& error) {
    return set_error(GRADSYNC_FILE_ERROR, error.what());
  } catch (const std::exception& error) {
    return set_error(GRADSYNC_SYSTEM_ERROR, error.what());
  } catch (...) {
    return set_error(GRADSYNC_SYSTEM_ERROR, "an unknown exception");
  }
}

std::size_t checked_size(const void* sized, const char* name) {
  constexpr std::size_t kMaxBytes = 4096;
  std::size_t size = 0;
  std::memcpy(&size, sized, sizeof(size));
  if (size <= sizeof(size) || size > kMaxBytes || size % sizeof(size) != 0) {
    reject("the `size` of `{}` is {}; set it to the struct's sizeof", name, size);
  }
  return size;
}

Buffer buffer_from(const gradsync_buffer& buffer, Device device) {
  const bool on_host = enum_from(buffer.memory, GRADSYNC_GROUP_MEMORY, true, "memory");
  // An empty buffer may be a zero-initialised struct, which has no valid dtype.
  const DType dtype = buffer.count == 0 && buffer.dtype == 0 ? DType::u8 : dtype_from(buffer.dtype);
  return {buffer.data, buffer.count, dtype, on_host ? Device::host() : device};
}

std::vector<Buffer> buffers_from(const gradsync_buffer* buffers, std::size_t count, Device device) {
  std::vector<Buffer> converted;
  for (const gradsync_buffer& buffer : non_null(buffers, count, "buffers"))
    converted.push_back(buffer_from(buffer, device));
  return converted;
}

}  // namespace gradsync::detail::c_api

const char* gradsync_version() { return GRADSYNC_VERSION; }

const char* gradsync_error_message() {
  const auto& error = gradsync::detail::c_api::last_error;
  return error.out_of_memory ? "out of memory" : error.message.c_str();
}

size_t gradsync_error_culprits(const int** ranks) {
  const auto& culprits = gradsync::detail::c_api::last_error.culprits;
  if (ranks != nullptr) *ranks = culprits.data();
  return culprits.size();
}
