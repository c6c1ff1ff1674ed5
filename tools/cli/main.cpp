#include "tools/cli/run.hpp"

int main(int argc, char** argv) { return gradsync::cli::run(argc, argv); }
