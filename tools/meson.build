# The command uses the public headers only, except that it has its own copy of the kernels, to time them. It is a
# library plus `main`, so that the tests can link it to the simulated device.
cli_deps = [threads, fmt, json, mpi, zlib]
cli = static_library('gradsync_cli',
  files(
    'cli/checker.cpp',
    'cli/dump.cpp',
    'cli/figures.cpp',
    'cli/gradient_set.cpp',
    'cli/launch.cpp',
    'cli/memory.cpp',
    'cli/options.cpp',
    'cli/output_file.cpp',
    'cli/player.cpp',
    'cli/rank.cpp',
    'cli/replay.cpp',
    'cli/report.cpp',
    'cli/run.cpp',
    'cli/schedule.cpp',
    'cli/values.cpp',
    'cli/bench/bench.cpp',
    'cli/bench/collectives.cpp',
    'cli/bench/launches.cpp',
    'cli/bench/pattern.cpp',
    'cli/bench/rig.cpp',
    'cli/bench/steps.cpp',
    'cli/bench/table.cpp',
    'cli/import/checkpoints.cpp',
    'cli/import/device_clock.cpp',
    'cli/import/events.cpp',
    'cli/import/import.cpp',
    'cli/import/passes.cpp',
    'cli/import/record.cpp',
    'cli/import/recording.cpp',
    'cli/pictures/charts.cpp',
    'cli/pictures/page.cpp',
    'cli/pictures/replay_pictures.cpp',
    'cli/pictures/step_log.cpp',
    'cli/planning/advice.cpp',
    'cli/planning/cluster.cpp',
    'cli/planning/findings.cpp',
    'cli/planning/flags.cpp',
    'cli/planning/inspect.cpp',
    'cli/planning/predict.cpp',
    'cli/planning/tune.cpp',
  ),
  has_mpi ? 'cli/bench/vendor_mpi.cpp' : [],
  has_nccl ? ['cli/bench/kernels.cpp', 'cli/bench/vendor_nccl.cpp'] : [],
  include_directories: [root_include, public_include],
  dependencies: [cli_deps, gpu_headers, dependency('CLI11', include_type: 'system'),
                 dependency('RapidJSON', include_type: 'system')])
gradsync_command = executable('gradsync', 'cli/main.cpp', has_nccl ? kernel_objects : [], link_language: 'cpp',
  include_directories: root_include, link_with: cli,
  dependencies: [gradsync_dep, cli_deps, gpu_libraries],
  install: true, install_rpath: ':'.join(['$ORIGIN' / relative_paths['libdir']] + gpu_rpath))

if has_mpi
  subdir('examples')
  # For tools/benchmark.
  executable('call_peer', 'peers/call_peer.cpp', dependencies: gradsync_dep, build_by_default: false)
  peers = [
    executable('mpi_peer', 'peers/mpi_peer.cpp', dependencies: mpi, build_by_default: false),
    executable('thread_peer', 'peers/thread_peer.cpp', dependencies: threads, build_by_default: false),
  ]
endif
