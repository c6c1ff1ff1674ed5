// Helpers for MPI_COMM_WORLD. They call MPI directly, so they work even after a gradsync group has failed.
#pragma once

#include <string>
#include <vector>

namespace gradsync::test::world {

int rank();
int size();
void barrier();
bool all(bool value);
/// Returns every rank's `text`, indexed by rank.
std::vector<std::string> gather(const std::string& text);

}  // namespace gradsync::test::world
