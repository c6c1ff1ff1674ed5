configure_file(input: 'config.h.in', output: 'config.h', install_dir: header_dir, install: installs_library,
  configuration: {
    'VERSION': meson.project_version(),
    'HAS_MPI': has_mpi.to_int(),
    'MPI_IS_OPEN_MPI': mpi_is_open_mpi.to_int(),
    'MPI_IS_MPICH': mpi_is_mpich.to_int(),
    'HAS_UCX': has_ucx.to_int(),
    'HAS_CUDA': has_cuda.to_int(),
    'HAS_NCCL': has_nccl.to_int(),
    'HAS_RPC': has_rpc.to_int(),
  })
public_headers = files('buffer.hpp', 'config.hpp', 'error.hpp', 'init.hpp', 'mpi.hpp', 'mpi_check.h', 'nccl.hpp',
  'process_group.hpp', 'rpc.hpp', 'rpc_mpi.hpp', 'store.hpp', 'stream.hpp')
