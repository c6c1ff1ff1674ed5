# Programs and files of the first release. They are never edited, so they are exempt from the formatters and linters.
as_released = ['optimization=0', 'warning_level=0', 'werror=false']
released = {'C': executable('api-c', 'api.c', dependencies: gradsync_dep, override_options: as_released + 'c_std=c11')}
if has_rpc
  released += {'C++': executable('api-cpp', 'api.cpp', dependencies: gradsync_dep, override_options: as_released)}
endif
foreach language, program : released
  test('released, ' + language, mpirun, args: ['-n', '2', program], env: under_mpi, timeout: 300)
endforeach
test('released, Python', python, suite: 'python', env: under_mpi, timeout: 300,
  args: [files('../tools/python/run.py'), meson.current_build_dir() / 'package', python_module, '--',
         mpirun.full_path(), '-n', '2', with_torch, files('api.py')])
test('released, files', python, args: [run_unittest, files('test_files.py')], depends: gradsync_command,
  env: under_mpi + {'GRADSYNC': gradsync_command.full_path()}, timeout: 300)
