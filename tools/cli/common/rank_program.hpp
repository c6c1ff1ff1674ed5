#pragma once

#include <fmt/core.h>

#include <functional>
#include <stdexcept>

#include <gradsync/process_group.hpp>

namespace gradsync::cli {

/// What a command does as one of several ranks.
struct Task {
  /// Throws `BadInput` if it cannot be done on a host where so many ranks keep their data in host memory.
  std::function<void(int host_ranks)> check_resources;
  /// Returns whether all results were right on all ranks. If it throws, it has failed the group.
  std::function<bool(const ProcessGroup&)> run;
};

/// Tells the other ranks of what `call` throws.
template <class Call>
auto or_abort(const ProcessGroup& group, Call call) {
  try {
    return call();
  } catch (const std::bad_alloc&) {
    group.abort("it is out of memory");
    throw std::runtime_error(fmt::format("rank {} is out of memory", group.rank()));
  } catch (const std::exception& error) {
    group.abort(error.what());
    throw;
  }
}

}  // namespace gradsync::cli
