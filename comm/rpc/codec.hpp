// Serialises values to bytes and back. It assumes that all workers have the same byte order.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <gradsync/buffer.hpp>

namespace gradsync::detail::remote {

template <class T>
concept Plain = std::is_integral_v<T> || std::is_enum_v<T>;

// A struct is made serialisable by a function `fields(archive, value)` that passes its members to `archive`.

class Writer {
 public:
  template <class... Values>
  void operator()(const Values&... values) {
    (put(values), ...);
  }
  std::string take() { return std::move(bytes_); }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (Plain<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      fields(*this, const_cast<T&>(value));
    }
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(values.size());
    for (const T& value : values) put(value);
  }
  void put(const std::string& text) {
    put(text.size());
    bytes_ += text;
  }
  void put(Device device) { put(device.is_host() ? -1 : device.index()); }

  std::string bytes_;
};

/// Deserialises with bounds checks, so a corrupted length causes neither an overrun nor a huge allocation.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <class... Values>
  void operator()(Values&... values) {
    (get(values), ...);
  }
  [[nodiscard]] bool at_end() const { return rest_.empty(); }

 private:
  std::string_view next(std::size_t size_bytes) {
    if (size_bytes > rest_.size()) throw std::runtime_error("it ends too early");
    const std::string_view bytes = rest_.substr(0, size_bytes);
    rest_.remove_prefix(size_bytes);
    return bytes;
  }
  template <class T>
  T read() {
    T value{};
    next(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  template <class T>
  void get(T& value) {
    if constexpr (Plain<T>) {
      value = read<T>();
    } else {
      fields(*this, value);
    }
  }
  template <class T>
  void get(std::vector<T>& values) {
    for (auto left = read<std::size_t>(); left > 0; --left) get(values.emplace_back());
  }
  void get(bool& value) { value = read<std::uint8_t>() != 0; }
  void get(std::string& text) { text = next(read<std::size_t>()); }
  void get(Device& device) {
    const int index = read<int>();
    device = index < 0 ? Device::host() : Device::cuda(index);
  }

  std::string_view rest_;
};

template <class T>
std::string to_bytes(const T& value) {
  Writer writer;
  writer(value);
  return writer.take();
}

/// Throws `std::runtime_error` unless `bytes` are exactly one `T`.
template <class T>
T from_bytes(std::string_view bytes) {
  Reader reader(bytes);  // NOLINT(misc-const-correctness): the call below changes it
  T value{};
  reader(value);
  if (!reader.at_end()) throw std::runtime_error("it goes on after its end");
  return value;
}

}  // namespace gradsync::detail::remote
