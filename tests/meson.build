run_unittest = files('support/run_unittest.py')
gtest = dependency('gtest', include_type: 'system')
rapidcheck = cpp.find_library('rapidcheck')
# Test code is compiled without optimisation, which shortens the build.
quick = ['optimization=0']
headers = declare_dependency(include_directories: [root_include, public_include],
  dependencies: [gtest, library_deps, gpu_headers])

yielding_mpi = []
if mpi_is_mpich
  yielding_mpi = declare_dependency(link_whole: static_library('yielding_mpich', 'support/yielding_mpich.cpp'))
endif

# Tests link the library's objects, so that they can call its private functions, and either the real GPU libraries or
# the simulated device.
devices = {'': declare_dependency(link_with: objects, sources: kernel_objects, dependencies: [headers, cuda_runtime, yielding_mpi])}
if has_nccl
  subdir('sim')
  devices += {'-sim': declare_dependency(dependencies: [on_sim, headers, yielding_mpi])}
endif

# Lets Open MPI and MPICH run on one machine as root, without ssh or a network, and with more ranks than cores.
local = {
  'OMPI_ALLOW_RUN_AS_ROOT': '1',
  'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1',
  'OMPI_MCA_plm': 'isolated',
  'OMPI_MCA_pml': 'ob1',
  'OMPI_MCA_btl': 'self,vader',
  'OMPI_MCA_btl_vader_single_copy_mechanism': 'none',
  'OMPI_MCA_oob_tcp_if_include': 'lo',
  'OMPI_MCA_mpi_yield_when_idle': '1',
  'OMPI_MCA_orte_execute_quiet': '1',
  'OMPI_MCA_rmaps_base_oversubscribe': '1',
  'OMPI_MCA_hwloc_base_binding_policy': 'none',
  'HYDRA_LAUNCHER': 'fork',
  'HYDRA_IFACE': 'lo',
  'UCX_NET_DEVICES': 'lo',
  'GRADSYNC_SOCKET_IFNAME': 'lo',
  'PYTHONDONTWRITEBYTECODE': '1',
  'UBSAN_OPTIONS': 'halt_on_error=1:print_stacktrace=1',
  'TSAN_OPTIONS': 'halt_on_error=1:suppressions=' + meson.current_source_dir() / 'support/tsan.supp',
}
# UCX's hooks on mmap crash a sanitized program before main.
local += get_option('b_sanitize') == 'none' ? {} : {'UCX_MEM_EVENTS': 'no'}
# Open MPI leaks memory, so leak detection is off for tests that use it.
under_mpi = local + {'ASAN_OPTIONS': 'detect_leaks=0'}

# The test programs that tools/gpu-check takes to a GPU host.
gpu_check_programs = []

support = static_library('test_support', 'support/backward.cpp', 'support/machine.cpp', 'support/numbers.cpp',
  'support/optimizer.cpp', dependencies: headers, override_options: per_element)
alone = static_library('test_main', 'support/main.cpp', dependencies: headers, override_options: quick)

units = executable('units', 'comm/health/diagnosis_test.cpp', 'comm/device/host_reduce_test.cpp',
  'reducer/buckets/bucketing_test.cpp', 'reducer/buckets/shard_rules_test.cpp', 'reducer/tuning/tuning_files_test.cpp',
  'reducer/tuning/tuning_test.cpp', 'reducer/trace/trace_test.cpp',
  has_mpi or has_ucx ? 'comm/host/growth_test.cpp' : [],
  'tools/cli/checker_test.cpp', cpp_args: '-DGRADSYNC_TRACES_FOLDER="@0@"'.format(meson.project_source_root() / 'tools/traces'),
  link_with: [alone, support, cli], dependencies: [devices[''], rapidcheck], override_options: quick)
test('units', units, env: local, timeout: 300)
start_up = executable('start-up', 'comm/bootstrap/launcher_test.cpp', 'comm/bootstrap/store_server_test.cpp',
  'comm/health/relay_test.cpp', has_ucx ? ['comm/init/init_test.cpp', 'elastic/elastic_test.cpp'] : [], link_with: alone,
  dependencies: devices[''], override_options: quick)
test('start-up', start_up, env: local, timeout: 300)

if has_cuda
  kernel_tests = static_library('kernel_tests', 'cuda_kernels/kernels_test.cpp', 'harness/needs_gpu.cpp',
    dependencies: headers, override_options: quick)
  foreach name, device : devices
    kernels = executable('kernels' + name, link_whole: kernel_tests, link_with: [alone, support], dependencies: device)
    gpu_check_programs += kernels
    test('kernels' + name, kernels, env: local, timeout: 300)
  endforeach
  test('machine code', python, args: [run_unittest, files('cuda_kernels/test_machine_code.py')], suite: 'machine-code',
    depends: kernel_objects, timeout: 300,
    env: local + {'KERNELS': kernel_objects[0].full_path(), 'TOOLS': meson.project_build_root() / 'disassembler',
                  'NVCC': nvcc.full_path(), 'GPU_ARCHS': ','.join(get_option('gpu_archs'))})
endif
if has_nccl
  nccl_tests = executable('nccl-sim', 'comm/health/blame_test.cpp', 'comm/nccl/nccl_blocking_test.cpp',
    'comm/nccl/nccl_costs_test.cpp', 'comm/nccl/nccl_test.cpp', 'comm/base/process_limits_test.cpp',
    'reducer/step/lost_step_test.cpp', link_with: [alone, support], dependencies: devices['-sim'],
    override_options: quick)
  test('nccl-sim', nccl_tests, env: local, timeout: 300)
  test('nccl loading', python, args: [run_unittest, files('comm/nccl/test_nccl_loading.py')], timeout: 300,
    depends: [libgradsync, libgradsync_static, gradsync_command, python_module],
    env: local + {'BUILD': meson.project_build_root(), 'NCCL_LIBRARY': nccl_path})
endif

if has_mpi
  # Debian gives each MPI's launcher a suffix, and the plain name to only one of them.
  mpirun = find_program({'ompi-c': 'mpirun.openmpi', 'mpich': 'mpirun.mpich'}.get(mpi_module, 'mpirun'), 'mpirun')
  harness = static_library('harness', 'harness/main.cpp', 'harness/setups.cpp', 'harness/world.cpp',
    dependencies: headers, override_options: quick)
  suites = static_library('suites',
    'comm/health/failure_suite.cpp',
    'comm/group/exchanges_suite.cpp',
    'comm/group/group_suite.cpp',
    'comm/group/reductions_suite.cpp',
    'comm/group/replicas_suite.cpp',
    'comm/group/streams_suite.cpp',
    'docs/samples_suite.cpp',
    'reducer/step/agreement_suite.cpp',
    'reducer/c_api/c_api_suite.cpp',
    'reducer/step/errors_suite.cpp',
    'reducer/step/hook_orders_suite.cpp',
    'reducer/observe/observing_suite.cpp',
    'comm/nccl/packing_suite.cpp',
    'reducer/reduction/combinations_suite.cpp',
    'reducer/reduction/comm_hooks_suite.cpp',
    'reducer/reduction/eight_bits_suite.cpp',
    'reducer/reduction/new_reduction_suite.cpp',
    'reducer/reduction/results_suite.cpp',
    'reducer/reduction/sparse_suite.cpp',
    'reducer/step/shared_order_suite.cpp',
    'reducer/step/steps_suite.cpp',
    'reducer/step/streams_suite.cpp',
    'reducer/step/unused_suite.cpp',
    has_cuda ? 'reducer/step/graphs_suite.cpp' : [],
    dependencies: headers, override_options: quick)
  foreach name, device : devices
    suite = executable('suite' + name, name == '' ? [] : 'reducer/step/quiet_device_suite.cpp',
      link_whole: suites, link_with: [harness, support], dependencies: [device, rapidcheck], override_options: quick)
    gpu_check_programs += suite
    # suite-sim skips the host setups, which `suite` covers. A sanitizer build runs only suite-sim, so it skips only
    # one of UCX's two.
    filter = name == '' ? [] : '--gtest_filter=*/nccl*:*/mpi_device'
    filter = get_option('b_sanitize') != 'none' ? '--gtest_filter=-*/ucx_two_hosts' : filter
    foreach ranks : ['1', '2', '3', '4']
      # UCX differs from MPI only below the algorithms, so two world sizes cover it.
      own_filter = name == '' and ranks in ['2', '4'] ? '--gtest_filter=-*/ucx*' : filter
      test('suite@0@, @1@ ranks'.format(name, ranks), mpirun, args: ['-n', ranks, suite, own_filter],
        env: under_mpi + {'GRADSYNC_SIM_SEED': ranks}, timeout: 900, priority: ranks == '1' ? 0 : 1)
    endforeach
  endforeach
  no_allocation = executable('no-allocation', 'reducer/step/no_allocation.cpp', link_with: [harness, support],
    dependencies: devices[''], override_options: quick)
  test('no allocation', mpirun, args: ['-n', '3', no_allocation], env: under_mpi, timeout: 300)
  on_purpose = executable('on-purpose', 'harness/on_purpose.cpp', link_with: [harness, support],
    dependencies: devices[''], override_options: quick)
  test('harness', python, args: [run_unittest, files('harness/test_harness.py')], depends: on_purpose,
    env: under_mpi + {'ON_PURPOSE': on_purpose.full_path()}, timeout: 300)
  test('example', mpirun, args: ['-n', '2', example], env: under_mpi, timeout: 300)
  foreach name, code : gpu_examples
    test(name, mpirun, args: ['-n', '2', gpu_example_programs[name]], env: under_mpi, timeout: 300)
    if has_nccl
      simulated = executable(name + '-sim', link_whole: code, dependencies: on_sim)
      gpu_check_programs += simulated
      test(name + '-sim', mpirun, args: ['-n', '3', simulated], env: under_mpi, timeout: 300)
    endif
  endforeach

  if has_rpc
    subdir('reducer/autograd')
  endif
  subdir('tools/install')
  subdir('life')
  subdir('tools/python')
  if has_ucx
    subdir('tools/libtorch')
  endif
  subdir('released')
endif

subdir('faults')
if has_ucx or has_nccl
  subdir('elastic')
endif
subdir('tools/cli')
test('layers', python, args: [run_unittest, files('test_layers.py')], env: local)
test('docs', python, args: [run_unittest, files('docs/test_docs.py')], env: local)
if has_nccl
  subdir('sim/real_nccl')
  job_on_nccl = executable('job-real-nccl', 'faults/job.cpp', cpp_args: '-DGRADSYNC_SIMULATED', link_with: support,
    dependencies: [on_real_nccl, headers], override_options: quick)
  # Kills a rank, or puts it to sleep, once in each phase.
  test('faults on NCCL', unless_stripped, suite: 'real-nccl', env: with_real_nccl, timeout: 900,
    args: [real_nccl_command, python.full_path(), files('faults/campaign.py'), job_on_nccl, '--backends', 'nccl',
           '--faults', 'killed', 'asleep', '--runs', '12', '--most-ranks', '3', '--timeout', '8', '--parallel', '4'])
  elastic_on_nccl = executable('elastic-job-real-nccl', link_whole: elastic_code['-sim'], link_with: support,
    dependencies: [on_real_nccl, headers])
  test('elastic faults on NCCL', unless_stripped, suite: 'real-nccl', env: with_real_nccl, timeout: 900,
    args: [real_nccl_command, python.full_path(), elastic_campaign, elastic_on_nccl, gradsync_command, '--places', 'nccl',
           '--faults', 'killed', 'throwing', '--count', '6', '--incidents', '3', '--most-ranks', '3', '--timeout', '20'])
endif
if has_mpi and has_nccl
  suite_on_nccl = executable('suite-real-nccl', link_whole: suites, link_with: [harness, support],
    dependencies: [on_real_nccl, headers, rapidcheck])
  # The other tests create many communicators, which is slow on the real NCCL.
  part = ['Group.*/nccl', 'Reductions.*/nccl', 'Results.*/nccl', 'Packing.*', 'SharedOrder.*', 'NcclGraphs.AWholeStep*',
          'Exchanges.*/nccl', 'Combinations.*/nccl', 'EightBits.*/nccl', 'Sparse.Only*/nccl', 'CommHooks.Compute*/nccl',
          'Failures.Mismatched*/nccl', 'Failures.AMessage*/nccl', 'Failures.AbortFrom*/nccl']
  foreach hosts, ranks_per_host : {'one host': '8', 'two hosts': '2'}
    test('suite on NCCL, ' + hosts, unless_stripped, suite: 'real-nccl', timeout: 900,
      args: [real_nccl_command, mpirun.full_path(), '-n', '3', suite_on_nccl, '--gtest_filter=' + ':'.join(part)],
      env: with_real_nccl + {'GRADSYNC_SIM_RANKS_PER_HOST': ranks_per_host})
  endforeach
  subdir('costs')
  if has_rpc
    subdir('tools/gpu')
  endif
endif

# The fuzz targets are only compiled here. tests/fuzz runs them.
static_library('trace_fuzz', 'reducer/trace/trace_fuzz.cpp', dependencies: headers, override_options: quick)
static_library('store_fuzz', 'comm/bootstrap/store_fuzz.cpp', dependencies: headers, override_options: quick)
static_library('import_fuzz', 'tools/cli/import_fuzz.cpp', dependencies: headers, override_options: quick)
static_library('public_headers_cpp17', 'support/public_headers.cpp', include_directories: public_include,
  dependencies: mpi, override_options: ['cpp_std=c++17'])
if has_cuda
  mpi_flags = has_mpi ? run_command('pkg-config', '--cflags-only-I', mpi_module, check: true).stdout().split() : []
  custom_target('public_headers_nvcc', input: 'support/public_headers.cpp', output: 'public_headers_nvcc.o',
    depfile: 'public_headers_nvcc.d', build_by_default: true,
    command: [nvcc, '-x', 'cu', '-std=c++17', '-Werror=all-warnings', '-ccbin', cpp.cmd_array()[-1], mpi_flags,
              mpi_defines, '-I@SOURCE_ROOT@/comm/include', '-I@SOURCE_ROOT@/reducer/include', '-Icomm/include',
              '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])
endif
