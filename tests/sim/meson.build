# The simulated device, but for NCCL's host side.
sim_core = static_library('sim_core',
  files('capture.cpp', 'communicator.cpp', 'cuda_api.cpp', 'exchange.cpp', 'fabric.cpp', 'fold.cpp', 'kernels.cpp',
        'memory.cpp', 'nccl_api.cpp', 'scheduler.cpp', 'shared_file.cpp', 'state.cpp'),
  pic: true, include_directories: root_include, dependencies: [threads, gpu_headers],
  # The kernels move elements as vectors of another type, which CUDA allows.
  cpp_args: '-fno-strict-aliasing')

# Linked in place of the kernels' object, the CUDA runtime and NCCL.
sim = static_library('gradsync_sim', 'nccl_model.cpp', link_whole: sim_core,
  pic: true, include_directories: root_include, dependencies: [threads, gpu_headers])
on_sim = declare_dependency(link_with: [objects, sim], dependencies: [library_deps, gpu_headers],
  include_directories: [root_include, public_include])

simulated_command = executable('gradsync-sim', 'replay_main.cpp', link_with: cli, dependencies: [on_sim, cli_deps])
