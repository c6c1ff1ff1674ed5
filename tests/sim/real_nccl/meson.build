# The tests of the simulator itself, and those that run on NVIDIA's library. ./versions runs the latter on other NCCL
# releases.
simulator_tests = static_library('simulator_tests', '../bare_nccl_test.cpp', '../device_test.cpp',
  dependencies: headers, override_options: quick)
test('simulator', executable('simulator', link_whole: simulator_tests, link_with: alone, dependencies: [on_sim, headers]),
  env: local, timeout: 120)

# NCCL leaks memory, so leak detection is off.
with_real_nccl = local + {'ASAN_OPTIONS': 'detect_leaks=0'}
bare_nccl = executable('bare-real-nccl', link_whole: simulator_tests, link_with: alone,
  dependencies: [on_real_nccl, headers])
test('bare calls on NCCL', bare_nccl, args: '--gtest_filter=Bare*', suite: 'real-nccl', env: with_real_nccl, timeout: 300)

# This script prefixes a test's command, so that the test is skipped if NCCL is stripped.
unless_stripped = find_program('unless-stripped')
test('replay on NCCL', unless_stripped, suite: 'real-nccl', timeout: 600,
  args: [real_nccl_command, python.full_path(), run_unittest, files('test_real_replay.py')],
  env: with_real_nccl + {'GRADSYNC': real_nccl_command.full_path(), 'NCCL_LIBRARY': nccl_path})
foreach hosts, setup : {'one host': ['views', '8'], 'several hosts': ['staged', '1']}
  test('cases on NCCL, ' + hosts, unless_stripped, suite: 'real-nccl', timeout: 900,
    args: [real_nccl_command, python.full_path(), check_cases, real_nccl_command, cases,
           '--', '--backend', 'nccl', '--deterministic', '--storage', setup[0]],
    env: with_real_nccl + {'GRADSYNC_SIM_RANKS_PER_HOST': setup[1]})
endforeach
