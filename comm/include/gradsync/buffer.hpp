#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include <gradsync/config.hpp>

namespace gradsync {

/// The type of a buffer's elements. Gradients are floating-point. The integers are for a group's own operations, and
/// `i8` is also a Reducer's 8-bit wire type.
enum class DType : std::uint8_t { f64, f32, f16, bf16, i64, i32, u8, i8 };

GRADSYNC_API std::size_t size_of(DType dtype);       ///< Returns the size of one element in bytes.
GRADSYNC_API std::string_view name_of(DType dtype);  ///< Returns a name such as "f32".

/// Says where memory lies: on the host (the default), or on one CUDA device.
class Device {
 public:
  constexpr Device() = default;
  static constexpr Device host() { return {}; }
  static constexpr Device cuda(int index) { return Device(index); }

  [[nodiscard]] constexpr bool is_host() const { return !is_cuda_; }
  [[nodiscard]] constexpr int index() const { return index_; }  ///< Returns the CUDA ordinal, or 0 for the host.

  friend constexpr bool operator==(Device a, Device b) { return a.is_cuda_ == b.is_cuda_ && a.index_ == b.index_; }
  friend constexpr bool operator!=(Device a, Device b) { return !(a == b); }

 private:
  constexpr explicit Device(int index) : index_(index), is_cuda_(true) {}

  int index_ = 0;
  bool is_cuda_ = false;
};

/// A view of `count` contiguous elements, which it does not own. `data` must be aligned for one element, and may be
/// null only if `count` is 0.
struct Buffer {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::f32;
  Device device{};
};

/// A buffer that `ProcessGroup::send_recv` sends to `peer`, or receives from it.
struct PeerBuffer {
  Buffer buffer{};
  int peer = 0;
};

/// The buffers of an operation: one buffer, a braced list or a vector. It refers to the `Buffer` structs without
/// copying them, so use it only as an argument and do not store it.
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
