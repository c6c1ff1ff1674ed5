// Hashes that ranks compare, so they must not depend on the standard library's version.
#pragma once

#include <cstdint>
#include <string_view>

namespace gradsync::detail {

template <class... Values>
constexpr std::uint64_t mix(std::uint64_t hash, Values... values) {
  for (const std::uint64_t value : {static_cast<std::uint64_t>(values)...}) {
    hash = (hash + value + 1) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 29;
  }
  return hash;
}

constexpr std::uint64_t hash_text(std::string_view text) {
  std::uint64_t hash = 0;
  for (const char byte : text) hash = mix(hash, static_cast<unsigned char>(byte));
  return hash;
}

}  // namespace gradsync::detail
