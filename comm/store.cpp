#include <gradsync/store.hpp>

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <system_error>

#include "comm/refuse.hpp"

namespace gradsync {

Store directory_store(const std::string& path) {
  if (path.empty()) detail::refuse("directory_store: the path is empty");
  const std::filesystem::path directory = std::filesystem::absolute(path);
  const auto set = [directory](const std::string& key, const std::string& value) {
    std::filesystem::create_directories(directory);
    // Renamed into place, so that a reader never sees half a value.
    const auto draft = directory / fmt::format(".{}.{:x}", key, std::random_device()());
    std::ofstream file(draft, std::ios::binary);
    file << value;
    file.close();
    if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + draft.string());
    std::filesystem::rename(draft, directory / key);
  };
  const auto get = [directory](const std::string& key) -> std::optional<std::string> {
    const std::ifstream file(directory / key, std::ios::binary);
    if (!file) return std::nullopt;
    std::ostringstream value;
    value << file.rdbuf();
    return value.str();
  };
  return {set, get};
}

}  // namespace gradsync
