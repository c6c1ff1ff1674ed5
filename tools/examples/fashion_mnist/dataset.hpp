#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace fashion {

inline constexpr std::size_t kPixels = std::size_t{28} * 28;
inline constexpr std::size_t kClasses = 10;

struct Dataset {
  /// `part` is "train" or "t10k". The files have their usual names, gzipped or not. Throws `std::runtime_error`.
  static Dataset read(const std::filesystem::path& folder, const std::string& part);

  [[nodiscard]] std::span<const std::uint8_t> image(std::size_t index) const {
    return std::span(pixels).subspan(index * kPixels, kPixels);
  }

  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> labels;
};

}  // namespace fashion
