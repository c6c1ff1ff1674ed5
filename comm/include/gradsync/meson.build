configure_file(input: 'config.hpp.in', output: 'config.hpp', configuration: {
  'VERSION': meson.project_version(),
  'HAS_MPI': has_mpi.to_int(),
  'HAS_CUDA': has_cuda.to_int(),
  'HAS_NCCL': has_nccl.to_int(),
})
