#include "tools/cli/replay/dump.hpp"

#include <fmt/core.h>

#include <bit>
#include <cctype>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace gradsync::cli {

void dump(const std::filesystem::path& path, const std::vector<Parameter>& parameters, const Step& step,
          const Memory& memory) {
  std::vector<ParameterId> ids;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    if (step.used(id)) ids.push_back(id);
  }
  // The format allows no padding between tensors. Wider types first keeps each one aligned for readers that map it.
  std::ranges::stable_sort(ids, std::greater(), [&](ParameterId id) { return size_of(parameters[id].dtype); });

  auto index = nlohmann::json::object();
  std::size_t offset = 0;
  for (const ParameterId id : ids) {
    const Parameter& parameter = parameters[id];
    std::string dtype(name_of(parameter.dtype));
    for (char& letter : dtype) letter = static_cast<char>(std::toupper(letter));
    const std::size_t end = offset + (element_count(parameter) * size_of(parameter.dtype));
    index[parameter.name] = {{"dtype", dtype}, {"shape", parameter.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string header = index.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');

  const auto temporary = path.parent_path() / fmt::format(".{}", path.filename().string());
  std::ofstream file(temporary, std::ios::binary);
  static_assert(std::endian::native == std::endian::little);
  const std::uint64_t header_bytes = header.size();
  file.write(reinterpret_cast<const char*>(&header_bytes), sizeof(header_bytes)) << header;
  for (const ParameterId id : ids) {
    memory.for_each_chunk(step.gradient(id), Memory::Access::read, [&](const HostChunk& chunk) {
      file.write(reinterpret_cast<const char*>(chunk.data),
                 static_cast<std::streamsize>(chunk.count * size_of(chunk.dtype)));
    });
  }
  file.close();
  if (!file) {
    const int cause = errno;
    std::error_code ignored;
    std::filesystem::remove(temporary, ignored);
    throw std::system_error(cause, std::generic_category(), "cannot write " + path.string());
  }
  std::filesystem::rename(temporary, path);
}

}  // namespace gradsync::cli
