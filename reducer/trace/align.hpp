#pragma once

#include <gradsync/trace.hpp>

namespace gradsync::detail {

/// Renumbers sorted passes that each rank has numbered by itself, so that the ranks' synchronised passes coincide. A
/// rank that accumulated less than another is given empty passes, and steps that not all ranks have are left out.
void align_ranks(Trace& trace);

}  // namespace gradsync::detail
