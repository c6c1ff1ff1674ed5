# All of the simulated device except NCCL's host side.
sim_core = static_library('sim_core',
  files('capture.cpp', 'communicator.cpp', 'cuda_api.cpp', 'exchange.cpp', 'fabric.cpp', 'fold.cpp', 'hosts.cpp',
        'kernels.cpp', 'memory.cpp', 'nccl_api.cpp', 'scheduler.cpp', 'shared_file.cpp', 'state.cpp'),
  pic: true, include_directories: root_include, dependencies: [threads, gpu_headers],
  # The kernels move elements as vectors of another type, which CUDA allows.
  cpp_args: '-fno-strict-aliasing', override_options: per_element)

# Linked in place of the kernels' object, the CUDA runtime and NCCL.
sim = static_library('gradsync_sim', 'nccl_model.cpp', link_whole: sim_core,
  pic: true, include_directories: root_include, dependencies: [threads, gpu_headers])
# The library refers to NCCL only weakly, which would not bring it out of an archive.
with_simulated_nccl = '-Wl,--undefined=ncclGetVersion'
on_sim = declare_dependency(link_with: [objects, sim], link_args: with_simulated_nccl,
  dependencies: [library_deps, gpu_headers], include_directories: [root_include, public_include])

# The simulated device with NVIDIA's library, loaded at run time, as NCCL's host side.
simulated_host = static_library('simulated_host',
  files('real_nccl/allocations.cpp', 'real_nccl/driver.cpp', 'real_nccl/host_side.cpp', 'real_nccl/loader.cpp',
        'real_nccl/nvml.cpp', 'real_nccl/runtime.cpp', 'real_nccl/shared_object.cpp', 'real_nccl/system.cpp'),
  link_whole: sim_core, pic: true, include_directories: root_include, dependencies: [threads, gpu_headers],
  cpp_args: '-DGRADSYNC_NCCL_LIBRARY="@0@"'.format(nccl_path))
on_real_nccl = declare_dependency(link_with: [objects, simulated_host], link_args: with_simulated_nccl,
  dependencies: [library_deps, gpu_headers], include_directories: [root_include, public_include])

simulated_main = static_library('simulated_main', 'replay_main.cpp',
  include_directories: [root_include, public_include], dependencies: [gpu_headers, cli_deps])
simulated_command = executable('gradsync-sim', link_whole: simulated_main, link_with: cli,
  dependencies: [on_sim, cli_deps])
real_nccl_command = executable('gradsync-real-nccl', link_whole: simulated_main, link_with: cli,
  dependencies: [on_real_nccl, cli_deps])
