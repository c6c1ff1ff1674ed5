// Keeps account of the program's requests and communicators, through MPI's profiling interface.
#pragma once

#include <string>

namespace gradsync::test::life {

/// "0 requests pending, 0 freed unfinished, 0 sends cancelled, 0 communicators left".
std::string describe_ledger();

}  // namespace gradsync::test::life
