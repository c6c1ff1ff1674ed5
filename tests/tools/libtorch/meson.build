# PyTorch's own CMake files need this much of CUDA. Without it, the example is linked to libtorch's CPU part alone.
toolkit = has_cuda and cuda_version.version_compare('>=12.6') ? {'CUDACXX': nvcc.full_path()} : {'CUDACXX': ''}
test('libtorch', python, args: [run_unittest, files('test_libtorch.py')], suite: 'python', timeout: 900, priority: 2,
  depends: [libgradsync, libgradsync_static, gradsync_command],
  env: under_mpi + toolkit + {'BUILD': meson.project_build_root(), 'INSTALL_PREFIX': get_option('prefix'),
                              'INSTALL_LIBDIR': get_option('libdir')})
