#pragma once

#include <string_view>
#include <vector>

#include "reducer/tuning/sweep.hpp"

namespace gradsync::detail {

/// The allreduces of each report of `gradsync bench --json` in the text. There is at least one, or else it rejects.
std::vector<Sweep> bench_sweeps(std::string_view text);

}  // namespace gradsync::detail
