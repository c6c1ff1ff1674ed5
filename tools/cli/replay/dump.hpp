#pragma once

#include <filesystem>
#include <vector>

#include <gradsync/reducer.hpp>

#include "tools/cli/common/memory.hpp"

namespace gradsync::cli {

/// Writes every gradient that some rank used as a safetensors file, which appears whole or not at all.
void dump(const std::filesystem::path& path, const std::vector<Parameter>& parameters, const Step& step,
          const Memory& memory);

}  // namespace gradsync::cli
