subdir('include/gradsync')

# These two instruction sets would add nothing to their neighbours but time to the build.
highway = declare_dependency(dependencies: dependency('libhwy', include_type: 'system'),
  compile_args: '-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL)')
comm_deps = [dependency('spdlog', include_type: 'system'), highway, ucx.partial_dependency(compile_args: true, includes: true)]
cpp.has_header('asio.hpp', required: true)
# Highway includes such a file once for each instruction set, so it cannot be compiled together with another. As a
# subproject's it would take the parent's build type, and be many times slower in a debug build.
host_kernels = []
foreach name : ['recode', 'reduce', 'stream_copy']
  host_kernels += static_library('gradsync_host_' + name, 'device/host' / name + '.cpp',
    include_directories: [root_include, public_include], dependencies: [fmt, comm_deps],
    gnu_symbol_visibility: 'inlineshidden', pic: true,
    override_options: ['unity=off'] + (meson.is_subproject() ? ['optimization=3'] : per_element))
endforeach

# This is a target of its own because the command links it too, for the benchmark's own NCCL calls.
nccl_loader = []
if has_nccl
  nccl_loader = static_library('gradsync_nccl_loader', 'nccl/loader.cpp',
    cpp_args: '-DGRADSYNC_NCCL_AT_BUILD="@0@"'.format(nccl_path), include_directories: [root_include, public_include],
    dependencies: [fmt, dl, gpu_headers], gnu_symbol_visibility: 'inlineshidden', pic: true, override_options: 'unity=off')
endif

comm_sources = files(
  'base/background_call.cpp', 'base/buffer.cpp', 'base/clock.cpp', 'base/deadline.cpp', 'base/fork.cpp', 'base/log.cpp',
  'base/profiler_range.cpp',
  'device/current_stream.cpp', 'device/device_checks.cpp', 'device/host/memory.cpp', 'device/stopwatch.cpp',
  'device/transfer.cpp',
  'health/failure.cpp', 'health/flight_recorder.cpp', 'health/inquiry.cpp', 'health/messages.cpp',
  'health/monitor.cpp', 'health/monitor_thread.cpp', 'health/relay.cpp', 'health/side_protocol.cpp',
  'health/verdict.cpp',
  'bootstrap/launcher.cpp', 'bootstrap/link_channel.cpp', 'bootstrap/mesh_rendezvous.cpp', 'bootstrap/router.cpp',
  'bootstrap/store.cpp', 'bootstrap/store_channel.cpp', 'bootstrap/store_rendezvous.cpp',
  'bootstrap/tcp/address.cpp', 'bootstrap/tcp/blocking_socket.cpp', 'bootstrap/tcp/event_loop.cpp',
  'bootstrap/tcp/mesh.cpp', 'bootstrap/tcp/store_client.cpp', 'bootstrap/tcp/store_protocol.cpp',
  'bootstrap/tcp/store_server.cpp',
  'init/init.cpp', 'init/open_store.cpp',
  'membership/beacon.cpp', 'membership/election.cpp', 'membership/ledger.cpp', 'membership/membership.cpp',
  'group/backend.cpp', 'group/exchanges.cpp', 'group/process_group.cpp', 'group/submit.cpp',
)
if has_cuda
  comm_sources += files('device/cuda/kernel_calls.cpp', 'device/cuda/runtime.cpp')
endif
if has_nccl
  comm_sources += files(
    'nccl/communicator.cpp', 'nccl/launch_queue.cpp', 'nccl/launcher.cpp', 'nccl/library.cpp', 'nccl/nccl_backend.cpp',
    'nccl/packer.cpp', 'nccl/pipeline.cpp', 'nccl/reductions.cpp', 'nccl/start.cpp', 'nccl/watchdog.cpp',
  )
  comm_sources += has_mpi ? files('nccl/start_from_mpi.cpp') : []
else
  comm_sources += files('nccl/no_nccl.cpp')
endif
if has_mpi or has_ucx
  comm_sources += files(
    'host/allreduce.cpp', 'host/device_staging.cpp', 'host/engine.cpp', 'host/message_exchange.cpp', 'host/host_backend.cpp',
    'host/recursive_exchange.cpp', 'host/shard_relay.cpp',
    'host/shard_exchange.cpp', 'host/transport.cpp', 'host/worker.cpp',
    'host/shm/fork_guard.cpp', 'host/shm/shared_file.cpp', 'host/shm/shared_memory.cpp',
    'host/shm/shm_group.cpp', 'host/shm/zero_loads.cpp',
  )
  comm_sources += has_cuda ? files('host/device_bridge.cpp') : []
endif
if has_mpi
  comm_sources += files(
    'bootstrap/mpi/checks.cpp', 'bootstrap/mpi/lifetime.cpp', 'bootstrap/mpi/rendezvous.cpp',
    'bootstrap/mpi/retire.cpp', 'bootstrap/mpi/side_channel.cpp',
    'host/mpi/mpi_group.cpp', 'host/mpi/mpi_transport.cpp',
  )
endif
if has_ucx
  comm_deps += declare_dependency(
    compile_args: '-DGRADSYNC_UCX_AT_BUILD="@0@"'.format(ucx.get_variable('libdir') / 'libucp.so.0'))
  comm_sources += files(
    'host/ucx/endpoints.cpp', 'host/ucx/library.cpp', 'host/ucx/loader.cpp', 'host/ucx/ucx_group.cpp',
    'host/ucx/ucx_transport.cpp',
  )
endif
if has_rpc
  comm_sources += files(
    'rpc/agent.cpp', 'rpc/client.cpp', 'rpc/core.cpp', 'rpc/device_context.cpp', 'rpc/envelope.cpp',
    'rpc/handler_threads.cpp', 'rpc/mpi_agent.cpp', 'rpc/mpi_transport.cpp',
    'rpc/server.cpp', 'rpc/termination.cpp',
  )
  comm_sources += has_cuda ? files('rpc/cuda_context.cpp') : []
endif
