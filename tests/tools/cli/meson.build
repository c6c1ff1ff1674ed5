check_cases = files('check_cases.py')
cases = meson.project_source_root() / 'tests/cases'

if has_mpi
  foreach storage : ['views', 'inplace', 'staged']
    test('cases, ' + storage, python,
      args: [check_cases, '--mpirun', gradsync_command, cases, '--', '--backend', 'mpi', '--storage', storage],
      env: under_mpi, timeout: 900)
  endforeach
  test('replay', python, args: [run_unittest, files('test_replay.py', 'test_replay_failures.py')], depends: gradsync_command,
    suite: 'command', priority: 1, env: under_mpi + {'GRADSYNC': gradsync_command.full_path()}, timeout: 900)

  test('import and tuning', python, args: [run_unittest, files('test_import.py', 'test_nccl_logs.py', 'test_tuning.py')],
    depends: gradsync_command, suite: 'command',
    env: under_mpi + {'GRADSYNC': gradsync_command.full_path()}, timeout: 900)
  test('pictures', python, args: [run_unittest, files('test_html_and_timeline.py')], depends: gradsync_command, suite: 'pictures',
    env: under_mpi + {'GRADSYNC': gradsync_command.full_path()}, timeout: 900)

  test('bench', python, args: [run_unittest, files('test_bench.py')], suite: 'command', timeout: 900,
    depends: [gradsync_command, has_nccl ? simulated_command : []],
    env: under_mpi + {'GRADSYNC': gradsync_command.full_path()} + (has_nccl ? {'SIMULATED': simulated_command.full_path()} : {}))

  examples_env = {'GRADSYNC': gradsync_command.full_path(), 'EXAMPLES': fs.parent(example.full_path())}
  examples = [gradsync_command, example, fashion_mnist, gpu_example_programs['flat_trainer']]
  if has_cuda
    listener = shared_module('nvtx_listener', '../../comm/base/nvtx_listener.cpp', dependencies: gpu_headers)
    examples_env += {'NVTX_LISTENER': listener.full_path()}
    examples += listener
  endif
  test('examples', python, args: [run_unittest, files('test_examples.py')], depends: examples, suite: 'examples',
    env: under_mpi + examples_env, timeout: 900)
endif

on_loopback = under_mpi + {'GRADSYNC': gradsync_command.full_path(), 'GRADSYNC_SOCKET_IFNAME': 'lo',
  'UCX_NET_DEVICES': 'lo', 'NCCL_SOCKET_IFNAME': 'lo', 'GLOO_SOCKET_IFNAME': 'lo'}
test('run', python, args: [run_unittest, files('test_run.py')], depends: gradsync_command, suite: 'command',
  env: on_loopback, timeout: 300)
if has_ucx
  test('launchers', python, args: [run_unittest, files('test_launchers.py')], suite: 'command', timeout: 900,
    depends: [gradsync_command, has_nccl ? simulated_command : []],
    env: on_loopback + (has_nccl ? {'SIMULATED': simulated_command.full_path()} : {}))
  test('restarts', python, args: [run_unittest, files('test_restarts.py')], suite: 'examples', timeout: 900,
    depends: [gradsync_command, fashion_mnist, elastic_example],
    env: on_loopback + {'EXAMPLES': fs.parent(example.full_path())})
  test('command with torch', python, args: [run_unittest, files('test_with_torch.py')], depends: gradsync_command,
    suite: 'python', env: on_loopback + {'TORCH_PYTHON': meson.project_build_root() / 'python/bin/python'}, timeout: 900)
endif

if has_nccl
  on_nccl = [simulated_command, cases, '--', '--backend', 'nccl', '--deterministic', '--storage']
  test('cases-sim, threads', python, args: [check_cases, on_nccl, 'staged'],
    env: local + {'GRADSYNC_SIM_THREADS': '1', 'GRADSYNC_SIM_SEED': '5'}, timeout: 900)
  test('cases-sim, processes', python, args: [check_cases, on_nccl, 'inplace'],
    env: local + {'GRADSYNC_SIM_SEED': '6'}, timeout: 900)
  if has_mpi
    test('cases-sim, mpirun', python, args: [check_cases, '--mpirun', on_nccl, 'views'],
      env: under_mpi + {'GRADSYNC_SIM_SEED': '7'}, timeout: 900)
  endif
  # With NCCL's own sums, which the cases cannot check.
  foreach name, env : {'threads': {'GRADSYNC_SIM_THREADS': '1'}, 'processes': {}}
    test('replay-sim, ' + name, simulated_command,
      args: ['replay', files('../../../tools/traces/densenet121.jsonl'), '--backend', 'nccl', '--ranks', '3',
             '--compute', 'none'],
      env: local + env, timeout: 900)
  endforeach
endif
