#include "tools/cli/dispatch.hpp"

int main(int argc, char** argv) { return gradsync::cli::run(argc, argv); }
