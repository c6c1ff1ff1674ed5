#include "dataset.hpp"

#include <arpa/inet.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

namespace fashion {
namespace {

/// An IDX file of bytes: a big-endian header of the type, the number of items and an item's `shape`, then the items.
std::vector<std::uint8_t> read_idx(std::string path, const std::vector<std::uint32_t>& shape) {
  if (!std::filesystem::is_regular_file(path)) path += ".gz";
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file)
    throw std::runtime_error(path + " cannot be read; install dataset-fashion-mnist, or name its folder with --data");

  constexpr std::uint32_t kBytes = 0x800;
  constexpr std::uint32_t kMostItems = 1'000'000;
  std::vector<std::uint32_t> header(2 + shape.size());
  const bool whole = gzfread(header.data(), sizeof(std::uint32_t), header.size(), file.get()) == header.size();
  for (std::uint32_t& word : header) word = ntohl(word);
  if (!whole || header[0] != kBytes + 1 + shape.size() || header[1] == 0 || header[1] > kMostItems ||
      !std::ranges::equal(std::span(header).subspan(2), shape)) {
    throw std::runtime_error(path + " is not one of Fashion-MNIST's files");
  }
  std::vector<std::uint8_t> items(header[1] * (shape.empty() ? 1 : kPixels));
  if (gzfread(items.data(), 1, items.size(), file.get()) != items.size())
    throw std::runtime_error(path + " is cut short");
  return items;
}

}  // namespace

Dataset Dataset::read(const std::filesystem::path& folder, const std::string& part) {
  Dataset data{read_idx(folder / (part + "-images-idx3-ubyte"), {28, 28}),
               read_idx(folder / (part + "-labels-idx1-ubyte"), {})};
  if (data.labels.size() * kPixels != data.pixels.size() || std::ranges::max(data.labels) >= kClasses) {
    throw std::runtime_error("the " + part + " labels in " + folder.string() + " do not belong to the images");
  }
  return data;
}

}  // namespace fashion
