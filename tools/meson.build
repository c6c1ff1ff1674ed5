# The command uses the public headers only, except that it has its own copy of the kernels and of NCCL's loader,
# for the benchmark. It is a library plus `main`, so that the tests can link it to the simulated device.
cli_deps = [threads, fmt, json, mpi, zlib]
cli = static_library('gradsync_cli',
  files(
    'cli/dispatch.cpp',
    'cli/bench/bench.cpp',
    'cli/bench/collectives.cpp',
    'cli/bench/context.cpp',
    'cli/bench/hooks.cpp',
    'cli/bench/pattern.cpp',
    'cli/bench/table.cpp',
    'cli/bench/trace_step.cpp',
    'cli/common/descendants.cpp',
    'cli/common/gradient_set.cpp',
    'cli/common/host_job.cpp',
    'cli/common/local_launcher.cpp',
    'cli/common/memory.cpp',
    'cli/common/output_file.cpp',
    'cli/common/placement.cpp',
    'cli/common/process.cpp',
    'cli/common/rank_setup.cpp',
    'cli/common/report_text.cpp',
    'cli/common/serial_reference.cpp',
    'cli/common/supervisor.cpp',
    'cli/html/charts.cpp',
    'cli/html/page.cpp',
    'cli/import/checkpoints.cpp',
    'cli/import/device_clock.cpp',
    'cli/import/events.cpp',
    'cli/import/import.cpp',
    'cli/import/passes.cpp',
    'cli/import/raw_event.cpp',
    'cli/import/trace_builder.cpp',
    'cli/inspect/inspect.cpp',
    'cli/predict/predict.cpp',
    'cli/replay/checker.cpp',
    'cli/replay/dump.cpp',
    'cli/replay/player.cpp',
    'cli/replay/replay.cpp',
    'cli/replay/schedule.cpp',
    'cli/replay/step_log.cpp',
    'cli/replay/summary.cpp',
    'cli/replay/timeline_files.cpp',
    'cli/run/restarter.cpp',
    'cli/run/run.cpp',
    'cli/tune/tune.cpp',
    'cli/tuning/advice.cpp',
    'cli/tuning/cluster.cpp',
    'cli/tuning/findings.cpp',
    'cli/tuning/wire_verdict.cpp',
  ),
  has_mpi ? 'cli/bench/vendor_mpi.cpp' : [],
  has_nccl ? ['cli/bench/kernels.cpp', 'cli/bench/vendor_nccl.cpp'] : [],
  include_directories: [root_include, public_include], link_with: nccl_loader,
  dependencies: [cli_deps, gpu_headers, dependency('CLI11', include_type: 'system'),
                 dependency('RapidJSON', include_type: 'system')])
gradsync_command = executable('gradsync', 'cli/main.cpp', has_nccl ? kernel_objects : [], link_language: 'cpp',
  include_directories: root_include, link_with: cli,
  dependencies: [gradsync_dep, cli_deps, cuda_runtime],
  install: true, install_rpath: '$ORIGIN' / relative_paths['libdir'])

subdir('examples')
if has_mpi
  # For tools/benchmark.
  if has_rpc
    executable('call_peer', 'peers/call_peer.cpp', dependencies: gradsync_dep, build_by_default: false)
  endif
  executable('hook_peer', 'peers/hook_peer.cpp', dependencies: gradsync_dep, build_by_default: false)
  peers = [
    executable('mpi_peer', 'peers/mpi_peer.cpp', dependencies: mpi, build_by_default: false),
    executable('thread_peer', 'peers/thread_peer.cpp', dependencies: threads, build_by_default: false),
  ]
endif
