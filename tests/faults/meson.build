foreach name, device : devices
  job = executable('job' + name, 'job.cpp', cpp_args: name == '' ? [] : '-DGRADSYNC_SIMULATED', link_with: support,
    dependencies: device, override_options: quick)
  gpu_check_programs += job
endforeach

backends = (has_mpi ? ['mpi', 'mpi-hosts'] : []) + (has_nccl ? ['nccl', 'nccl-init'] : [])
backends += has_ucx ? ['ucx', 'ucx-hosts'] : []
test('faults', python, args: [files('campaign.py'), job, '--runs', '30', '--timeout', '3', '--slow-store', '0.3',
  '--backends', backends],
  env: under_mpi, timeout: 900)
test('suspended jobs', python, env: under_mpi, timeout: 900,
  args: [files('campaign.py'), job, '--runs', '6', '--timeout', '3', '--faults', 'job suspended', '--backends', backends])
