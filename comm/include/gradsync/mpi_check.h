// Stops the compilation of a program whose <mpi.h> is not of the family that gradsync was built with. The families give
// MPI_Comm different types and values, so such a program would fail to link or crash.
#pragma once

#include <mpi.h>

#include <gradsync/config.h>

#if GRADSYNC_MPI_IS_OPEN_MPI && !defined(OPEN_MPI)
#error \
    "This gradsync was built with Open MPI, but <mpi.h> is another MPI's, whose binary interface differs. Compile with Open MPI, or build gradsync with -Dmpi_module set to your MPI."
#elif GRADSYNC_MPI_IS_MPICH && !defined(MPICH_NAME)
#error \
    "This gradsync was built with MPICH or a derivative, but <mpi.h> is another MPI's, whose binary interface differs. Compile with MPICH, or build gradsync with -Dmpi_module set to your MPI."
#elif (!GRADSYNC_MPI_IS_OPEN_MPI && defined(OPEN_MPI)) || (!GRADSYNC_MPI_IS_MPICH && defined(MPICH_NAME))
#error \
    "This gradsync was built with neither Open MPI nor MPICH, but <mpi.h> is one of theirs. Compile with the same MPI, or build gradsync with -Dmpi_module set to your MPI."
#endif
