#pragma once

#include <fmt/core.h>

#include <random>
#include <string>
#include <string_view>

namespace gradsync::detail::tcp {

/// Returns 128 random bits, as hexadecimal digits.
inline std::string make_secret() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random());
}

/// Compares in a time that does not show where the two differ.
inline bool is_secret(std::string_view given, std::string_view secret) {
  if (given.size() != secret.size()) return false;
  unsigned difference = 0;
  for (std::size_t i = 0; i < secret.size(); ++i) difference |= static_cast<unsigned char>(given[i] ^ secret[i]);
  return difference == 0;
}

}  // namespace gradsync::detail::tcp
