subdir('include/gradsync')

# These two instruction sets would add nothing to their neighbours but time to the build.
highway = declare_dependency(dependencies: dependency('libhwy', include_type: 'system'),
  compile_args: '-DHWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL)')
comm_deps = [dependency('spdlog', include_type: 'system'), highway]
# Highway includes this file once for each instruction set, so it cannot be part of a unity build. As a subproject's
# it would take the parent's build type, and be many times slower in a debug build.
host_kernels = static_library('gradsync_host_kernels', 'host/reduce.cpp',
  include_directories: [root_include, public_include], dependencies: [fmt, comm_deps],
  gnu_symbol_visibility: 'inlineshidden', pic: true,
  override_options: ['unity=off'] + (meson.is_subproject() ? ['optimization=3'] : []))

comm_sources = files(
  'backend.cpp',
  'background_call.cpp',
  'buffer.cpp',
  'clock.cpp',
  'context.cpp',
  'deadline.cpp',
  'device_checks.cpp',
  'failure.cpp',
  'fork.cpp',
  'host_exchange.cpp',
  'issue.cpp',
  'left_out.cpp',
  'log.cpp',
  'operation.cpp',
  'process_group.cpp',
  'profiler_range.cpp',
  'rendezvous.cpp',
  'replica_check.cpp',
  'stopwatch.cpp',
  'store.cpp',
  'stream.cpp',
  'timeout_extension.cpp',
  'diagnosis/flight_recorder.cpp',
  'diagnosis/inquiry.cpp',
  'diagnosis/messages.cpp',
  'diagnosis/monitor.cpp',
  'diagnosis/side_protocol.cpp',
  'diagnosis/signature.cpp',
  'diagnosis/store_channel.cpp',
  'diagnosis/verdict.cpp',
  'host/memory.cpp',
)
if has_cuda
  comm_sources += files('cuda/kernel_calls.cpp', 'cuda/runtime.cpp')
endif
if has_mpi
  comm_sources += files(
    'mpi/allreduce.cpp',
    'mpi/checks.cpp',
    'mpi/collectives.cpp',
    'mpi/engine.cpp',
    'mpi/engine_device.cpp',
    'mpi/fork_guard.cpp',
    'mpi/host_team.cpp',
    'mpi/mailbox.cpp',
    'mpi/mpi_backend.cpp',
    'mpi/rendezvous.cpp',
    'mpi/retire.cpp',
    'mpi/roll_call.cpp',
    'mpi/shard_exchange.cpp',
    'mpi/shared_file.cpp',
    'mpi/shared_memory.cpp',
    'mpi/side_channel.cpp',
    'mpi/team_collectives.cpp',
    'mpi/transport.cpp',
    'mpi/worker.cpp',
    'mpi/zero_loads.cpp',
    'rpc/agent.cpp',
    'rpc/client.cpp',
    'rpc/core.cpp',
    'rpc/device_context.cpp',
    'rpc/device_map.cpp',
    'rpc/envelope.cpp',
    'rpc/flow_control.cpp',
    'rpc/handler_threads.cpp',
    'rpc/host_context.cpp',
    'rpc/marshaller.cpp',
    'rpc/mpi_agent.cpp',
    'rpc/mpi_wire.cpp',
    'rpc/outbox.cpp',
    'rpc/pool.cpp',
    'rpc/server.cpp',
    'rpc/termination.cpp',
  )
  if has_cuda
    comm_sources += files('mpi/device_bridge.cpp', 'rpc/cuda_context.cpp')
  endif
endif
if has_nccl
  comm_sources += files(
    'nccl/bucket_timer.cpp',
    'nccl/checks.cpp',
    'nccl/comm_stream.cpp',
    'nccl/communicator.cpp',
    'nccl/graphs.cpp',
    'nccl/launch_queue.cpp',
    'nccl/launcher.cpp',
    'nccl/library.cpp',
    'nccl/nccl_backend.cpp',
    'nccl/packer.cpp',
    'nccl/pipeline.cpp',
    'nccl/start.cpp',
    'nccl/watchdog.cpp',
  )
  if has_mpi
    comm_sources += files('nccl/start_from_mpi.cpp')
  endif
endif
