#include "comm/base/buffer.hpp"

#include <array>

#include "comm/base/reject.hpp"

namespace gradsync {
namespace {

struct Traits {
  std::string_view name;
  std::size_t size;
};

const Traits& traits_of(DType dtype) {
  static constexpr std::array<Traits, 8> kTraits{
      {{"f64", 8}, {"f32", 4}, {"f16", 2}, {"bf16", 2}, {"i64", 8}, {"i32", 4}, {"u8", 1}, {"i8", 1}}};
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kTraits.size()) detail::reject("{} is not a DType", index);
  return kTraits[index];
}

}  // namespace

std::size_t size_of(DType dtype) { return traits_of(dtype).size; }
std::string_view name_of(DType dtype) { return traits_of(dtype).name; }

namespace detail {

std::size_t total_count(std::span<const Buffer> buffers) {
  std::size_t count = 0;
  for (const Buffer& buffer : buffers) count += buffer.count;
  return count;
}

std::string describe(Device device) {
  return device.is_host() ? "the host" : fmt::format("CUDA device {}", device.index());
}

void check_buffer(std::string_view what, const Buffer& buffer) {
  constexpr std::size_t kMostBytes = std::size_t{1} << 48;
  const std::size_t width = size_of(buffer.dtype);
  if (buffer.count > kMostBytes / width) reject("{}: {} elements are more than any memory holds", what, buffer.count);
  if (buffer.count > 0 && buffer.data == nullptr) reject("{}: the pointer to {} elements is null", what, buffer.count);
  if (reinterpret_cast<std::uintptr_t>(buffer.data) % width != 0) {
    reject("{}: the address {} is not aligned for {}", what, buffer.data, name_of(buffer.dtype));
  }
}

}  // namespace detail
}  // namespace gradsync
