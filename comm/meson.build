subdir('include/gradsync')

comm_deps = [dependency('spdlog', include_type: 'system'), dependency('libhwy', include_type: 'system')]
comm_sources = files(
  'address.cpp',
  'backend.cpp',
  'buffer.cpp',
  'context.cpp',
  'deadline.cpp',
  'failure.cpp',
  'host_exchange.cpp',
  'left_out.cpp',
  'log.cpp',
  'operation.cpp',
  'process_group.cpp',
  'store.cpp',
  'stream.cpp',
  'diagnosis/flight_recorder.cpp',
  'diagnosis/messages.cpp',
  'diagnosis/monitor.cpp',
  'diagnosis/signature.cpp',
  'diagnosis/store_channel.cpp',
  'diagnosis/verdict.cpp',
  'host/memory.cpp',
  'host/reduce.cpp',
)
if has_cuda
  comm_sources += files('cuda/kernel_calls.cpp', 'cuda/runtime.cpp')
endif
if has_mpi
  comm_sources += files(
    'mpi/allreduce.cpp',
    'mpi/collectives.cpp',
    'mpi/engine.cpp',
    'mpi/host_team.cpp',
    'mpi/mpi_backend.cpp',
    'mpi/retire.cpp',
    'mpi/shared_memory.cpp',
    'mpi/side_channel.cpp',
    'mpi/transport.cpp',
    'mpi/worker.cpp',
  )
  if has_cuda
    comm_sources += files('mpi/device_bridge.cpp')
  endif
endif
if has_nccl
  comm_sources += files(
    'nccl/communicator.cpp',
    'nccl/launcher.cpp',
    'nccl/nccl_backend.cpp',
    'nccl/start.cpp',
    'nccl/watchdog.cpp',
  )
  if has_mpi
    comm_sources += files('nccl/start_from_mpi.cpp')
  endif
endif
