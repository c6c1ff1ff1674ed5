#pragma once

#include <filesystem>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// Atomically writes a safetensors file with every gradient that some rank used.
void dump(const std::filesystem::path& path, const std::vector<Parameter>& parameters, const Step& step,
          const Memory& memory);

}  // namespace gradsync::cli
