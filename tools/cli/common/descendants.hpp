#pragma once

#include <sys/types.h>

#include <vector>

namespace gradsync::cli {

/// Returns this process's children, their children and so on, with parents first. It returns none if /proc is missing
/// or belongs to another PID namespace.
std::vector<pid_t> descendants();

}  // namespace gradsync::cli
