#include "tests/harness/world.hpp"

#include <mpi.h>

namespace gradsync::test::world {

int rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

int size() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  return size;
}

void barrier() { MPI_Barrier(MPI_COMM_WORLD); }

bool all(bool value) {
  int agreed = value ? 1 : 0;
  MPI_Allreduce(MPI_IN_PLACE, &agreed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  return agreed != 0;
}

std::vector<std::string> gather(const std::string& text) {
  std::vector<std::string> texts;
  for (int root = 0; root < size(); ++root) {
    std::string& theirs = texts.emplace_back(text);
    auto length = static_cast<int>(text.size());
    MPI_Bcast(&length, 1, MPI_INT, root, MPI_COMM_WORLD);
    theirs.resize(static_cast<std::size_t>(length));
    MPI_Bcast(theirs.data(), length, MPI_CHAR, root, MPI_COMM_WORLD);
  }
  return texts;
}

}  // namespace gradsync::test::world
