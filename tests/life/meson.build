# With the simulated device, the same scenarios run on NCCL too.
life = executable('life', 'fork.cpp', 'main.cpp', 'mpi_ledger.cpp', 'sharing.cpp', 'start_and_end.cpp',
  dependencies: devices[has_nccl ? '-sim' : ''], override_options: quick)
test('life', python, args: [run_unittest, files('test_life.py')], depends: life, timeout: 900, priority: 1,
  env: under_mpi + {'LIFE': life.full_path(), 'BACKENDS': has_nccl ? 'mpi nccl' : 'mpi'})
