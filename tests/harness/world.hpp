// The ranks that the launcher started. These calls go straight to MPI, so they work whatever state a group is in.
#pragma once

#include <string>
#include <vector>

namespace gradsync::test::world {

int rank();
int size();
void barrier();
bool all(bool value);
/// Every rank's `text`, by rank.
std::vector<std::string> gather(const std::string& text);

}  // namespace gradsync::test::world
