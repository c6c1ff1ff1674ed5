// Starting a group from an MPI communicator, in C. The caller initialises and finalises MPI.
#pragma once

#include <gradsync/gradsync.h>

#if !GRADSYNC_HAS_MPI
#error \
    "This gradsync was built without MPI. Start NCCL from a store (<gradsync/gradsync.h>), or build with -Dmpi=enabled."
#endif

#include <mpi.h>

#include <gradsync/mpi_check.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Creates a group over shared memory and MPI. It needs `MPI_THREAD_MULTIPLE`. `device` may be GRADSYNC_HOST.
GRADSYNC_API gradsync_status gradsync_mpi_group(MPI_Comm communicator, int device,
                                                const gradsync_group_options* options, gradsync_group** group);
/// Creates a group over NCCL, with a rendezvous through MPI at any thread level.
GRADSYNC_API gradsync_status gradsync_nccl_group_from_mpi(MPI_Comm communicator, int device,
                                                          const gradsync_group_options* options,
                                                          gradsync_group** group);

#ifdef __cplusplus
}
#endif
