#include "tools/cli/replay/dump.hpp"

#include <fmt/format.h>

#include <bit>
#include <cctype>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace gradsync::cli {
namespace {

struct DumpedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  Gradient elements;
};

/// A sparse result becomes two tensors, named like the attributes of PyTorch's.
std::vector<DumpedTensor> tensors_of(const std::vector<Parameter>& parameters, const Step& step) {
  std::vector<DumpedTensor> tensors;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Parameter& parameter = parameters[id];
    if (!step.used(id)) continue;
    if (parameter.sparse_rows == 0) {
      tensors.push_back({parameter.name, parameter.shape, step.gradient(id)});
      continue;
    }
    const auto [indices, values] = step.rows(id);
    std::vector<std::int64_t> shape = parameter.shape;
    shape[0] = static_cast<std::int64_t>(indices.count);
    tensors.push_back({parameter.name + ".indices", {shape[0]}, {indices.data, indices.count, indices.dtype}});
    tensors.push_back({parameter.name + ".values", shape, {values.data, values.count, values.dtype}});
  }
  return tensors;
}

}  // namespace

void dump(const std::filesystem::path& path, const std::vector<Parameter>& parameters, const Step& step,
          const Memory& memory) {
  std::vector<DumpedTensor> tensors = tensors_of(parameters, step);
  // The format allows no padding between tensors. Wider types first keeps each one aligned for readers that map it.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const DumpedTensor& tensor) { return size_of(tensor.elements.dtype); });

  auto index = nlohmann::json::object();
  std::size_t offset = 0;
  for (const auto& [name, shape, elements] : tensors) {
    if (index.contains(name)) throw std::runtime_error(fmt::format("--dump: two tensors would be named {:?}", name));
    std::string dtype(name_of(elements.dtype));
    for (char& letter : dtype) letter = static_cast<char>(std::toupper(letter));
    const std::size_t end = offset + (elements.count * size_of(elements.dtype));
    index[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string header = index.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');

  const auto temporary = path.parent_path() / fmt::format(".{}", path.filename().string());
  std::ofstream file(temporary, std::ios::binary);
  static_assert(std::endian::native == std::endian::little);
  const std::uint64_t header_bytes = header.size();
  file.write(reinterpret_cast<const char*>(&header_bytes), sizeof(header_bytes)) << header;
  for (const DumpedTensor& tensor : tensors) {
    memory.for_each_chunk(tensor.elements, Memory::Access::read, [&](const HostChunk& chunk) {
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
