python = import('python').find_installation(get_option('wheel') ? '' : 'python3', pure: false)
package_dir = python.get_install_dir(subdir: 'gradsync')
package_sources = {
  '': ['__init__.py', '_arrays.py', '_comm_hook.py', '_core.pyi', '_elastic.py', '_errors.py', '_group.py', '_launch.py',
       '_lifetime.py', '_nvidia.py', '_parameters.py', '_reducer.py', '_start.py', '_torch_start.py', 'py.typed'],
  'torch': ['__init__.py', '__main__.py', '_attachment.py', '_backend.py', '_backend_base.py', '_backward.py', '_channels.py',
            '_collectives.py', '_comm_hook.py', '_completer.py', '_connections.py', '_contents.py', '_ddp_base.py', '_drift.py',
            '_elastic.py', '_elastic_state.py', '_forward_log.py', '_groups.py', '_in_flight.py', '_install.py', '_internals.py', '_join.py',
            '_labels.py', '_load_queue.py', '_mixed_precision.py', '_optimizers.py', '_reduction.py', '_replica.py',
            '_serial_thread.py', '_slot.py', '_sparse_slot.py', '_step_state.py', '_tensors.py', '_used_parameters.py', '_work.py',
            '_wrapper.py'],
}
if get_option('wheel')
  foreach folder, names : package_sources
    foreach name : names
      python.install_sources('gradsync' / folder / name, subdir: 'gradsync' / folder)
    endforeach
  endforeach
endif

binding = static_library('gradsync_binding',
  'binding/dlpack.cpp', 'binding/elastic.cpp', 'binding/group.cpp', 'binding/module.cpp', 'binding/reducer.cpp',
  cpp_args: '-DPy_LIMITED_API=0x030A0000', include_directories: [root_include, public_include],
  dependencies: [python.dependency(include_type: 'system').partial_dependency(compile_args: true, includes: true), mpi],
  gnu_symbol_visibility: 'inlineshidden', pic: true, override_options: 'optimization=1')

# The module has the library and the CUDA runtime inside it and hidden, so it cannot clash with a framework's runtime.
module_exports = '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'
python_module = shared_module('_core', kernel_objects, name_prefix: '', name_suffix: 'abi3.so', link_language: 'cpp',
  link_whole: binding, link_with: objects, link_args: module_exports, dependencies: [library_deps, cuda_runtime],
  install: get_option('wheel'), install_dir: package_dir)

# The module loads UCX through this empty library, so that auditwheel sees the dependency and bundles it.
if get_option('wheel') and has_ucx
  shared_module('gradsync_ucx', configure_file(output: 'empty.cpp', command: ['true'], capture: true),
    dependencies: ucx, link_args: '-Wl,--no-as-needed', install: true, install_dir: package_dir)
endif
