rpc_tests = '../../comm/rpc'
autograd_suites = static_library('autograd_suites', 'backward_suite.cpp', 'contexts_suite.cpp',
  rpc_tests / 'rpc_suite.cpp', rpc_tests / 'devices_suite.cpp', rpc_tests / 'failures_suite.cpp',
  rpc_tests / 'flow_control_suite.cpp', rpc_tests / 'mpi_requests_suite.cpp', rpc_tests / 'workers.cpp',
  dependencies: headers, override_options: quick)
foreach name, device : devices
  program = executable('autograd' + name, name == '' ? [] : rpc_tests / 'simulated_device_suite.cpp',
    link_whole: autograd_suites,
    cpp_args: get_option('b_sanitize') == 'none' ? [] : '-DGRADSYNC_SANITIZED',
    link_with: [harness, support], dependencies: device, override_options: quick)
  gpu_check_programs += program
  test('autograd' + name, mpirun, args: ['-n', '3', program, name == '' ? [] : '--gtest_filter=*/device'],
    env: under_mpi, suite: 'autograd', timeout: 900, priority: 1)
endforeach
test('pipeline', python, args: [run_unittest, files('test_pipeline.py')], depends: pipeline,
  env: under_mpi + {'PIPELINE': pipeline.full_path()}, suite: 'autograd', timeout: 300)
