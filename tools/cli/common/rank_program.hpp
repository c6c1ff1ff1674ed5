#pragma once

#include <fmt/core.h>

#include <functional>
#include <stdexcept>

#include <gradsync/process_group.hpp>

namespace gradsync::cli {

/// The part of a command that runs on every rank.
struct RankProgram {
  /// Throws `BadInput` if this host lacks the resources for `host_ranks` ranks with data in host memory (0 on GPUs).
  std::function<void(int host_ranks)> check_resources;
  /// Returns whether the results were correct on all ranks. It aborts the group before it throws.
  std::function<bool(const ProcessGroup&)> run;
};

/// Returns `call()`. If that throws, aborts the group first, so that the other ranks fail with the same message.
template <class Call>
auto abort_group_on_error(const ProcessGroup& group, Call call) {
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
