#pragma once

#include <gradsync/process_group.hpp>

namespace gradsync::detail {

/// The memory whose addresses a Reducer has given out, which it takes along to a new group. Each part is empty for a
/// new Reducer, which allocates it.
struct LastingMemory {
  Allocation arena{};
  Allocation norm{};
  Allocation skip_flag{};
};

}  // namespace gradsync::detail
