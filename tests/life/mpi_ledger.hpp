// Counts the program's MPI requests and communicators through MPI's profiling interface (PMPI), to detect leaks.
#pragma once

#include <string>

namespace gradsync::test::life {

/// Returns a line such as "0 requests pending, 0 freed unfinished, 0 sends cancelled, 0 communicators left".
std::string describe_ledger();

}  // namespace gradsync::test::life
