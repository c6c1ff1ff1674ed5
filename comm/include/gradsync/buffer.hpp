#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include <gradsync/config.hpp>

namespace gradsync {

/// Gradients have one of the four floating-point types. The integers are for a group's own operations.
enum class DType : std::uint8_t { f64, f32, f16, bf16, i64, i32, u8 };

GRADSYNC_API std::size_t size_of(DType dtype);
GRADSYNC_API std::string_view name_of(DType dtype);

/// Where memory lies: on the host (the default), or on one CUDA device.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device host() { return {}; }
  static constexpr Device cuda(int index) { return Device(index); }

  [[nodiscard]] constexpr bool is_host() const { return !is_cuda_; }
  /// The CUDA device's number; 0 for the host.
  [[nodiscard]] constexpr int index() const { return index_; }

  friend constexpr bool operator==(Device a, Device b) { return a.is_cuda_ == b.is_cuda_ && a.index_ == b.index_; }
  friend constexpr bool operator!=(Device a, Device b) { return !(a == b); }

 private:
  constexpr explicit Device(int index) : index_(index), is_cuda_(true) {}

  int index_ = 0;
  bool is_cuda_ = false;
};

/// `count` elements in a row, which the buffer does not own. `data` needs the alignment of one element, and may be
/// null only if `count` is 0.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::f32;
  Device device{};
};

/// The argument of an operation: one buffer, a braced list or a vector of them. It refers to the `Buffer` structs
/// without copying them, so it is for passing and not for keeping.
class BufferList {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  BufferList(const Buffer& one) : BufferList(&one, 1) {}
  BufferList(std::initializer_list<Buffer> list) : BufferList(list.begin(), list.size()) {}
  BufferList(const std::vector<Buffer>& list) : BufferList(list.data(), list.size()) {}
  // NOLINTEND(google-explicit-constructor)
  explicit BufferList(const Buffer* first, std::size_t size) : first_(first), size_(size) {}

  [[nodiscard]] const Buffer* begin() const { return first_; }
  [[nodiscard]] const Buffer* end() const { return first_ + size_; }

 private:
  const Buffer* first_;
  std::size_t size_;
};

}  // namespace gradsync
