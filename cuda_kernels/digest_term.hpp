#pragma once

#include <cstdint>

namespace gradsync::kernels {

/// An array's digest (checksum) is the wrapping sum of this hash over its elements, so a host or a GPU can add them in
/// any order. The hash is one-to-one in `bits`, so changing a single element always changes the digest.
constexpr std::uint64_t digest_term(std::uint64_t bits, std::uint64_t index) {
  std::uint64_t hash = bits + ((index + 1) * 0x9E3779B97F4A7C15U);
  hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93U;
  hash = (hash ^ (hash >> 32)) * 0xD6E8FEB86659FD93U;
  return hash ^ (hash >> 32);
}

}  // namespace gradsync::kernels
