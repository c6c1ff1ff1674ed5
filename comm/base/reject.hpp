#pragma once

#include <fmt/core.h>

#include <utility>

#include <gradsync/error.hpp>

namespace gradsync::detail {

template <class... Args>
[[noreturn]] void reject(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace gradsync::detail
