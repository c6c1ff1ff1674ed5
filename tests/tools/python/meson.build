modules = [python_module]
if has_nccl
  modules += shared_module('_core_simulated', name_prefix: '', link_whole: binding, link_args: module_exports,
    dependencies: on_sim)
endif

# `tools/test --all` makes this environment, with PyTorch in it.
with_torch = meson.project_build_root() / 'python/bin/python'
# Importing PyTorch costs each rank seconds, so all tests of the wrapper share one start.
wrapper_tests = files('test_torch_random.py', 'test_torch.py', 'test_torch_backward.py', 'test_torch_hooks.py',
  'test_torch_modules.py', 'test_torch_options.py', 'test_torch_tensors.py', 'test_torch_backend.py',
  'test_torch_ddp.py', 'test_torch_steps.py')
foreach name, ranks : {'package': '3', 'torch': '2', 'drop_in': '', 'launching': '', 'exiting': '', 'elastic': '',
                       'profiles': ''}
  launcher = ranks == '' ? [] : [mpirun.full_path(), '-n', ranks]
  test('python, ' + name, python, suite: 'python', timeout: 900, priority: 1, depends: gradsync_command,
    env: under_mpi + {'GRADSYNC': gradsync_command.full_path()},
    args: [files('run.py'), meson.current_build_dir() / name, modules, '--',
           launcher, with_torch, run_unittest, name == 'torch' ? wrapper_tests : files('test_@0@.py'.format(name))])
endforeach
