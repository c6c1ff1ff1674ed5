project('gradsync', 'cpp', version: '0.1.0', meson_version: '>=1.0.1',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'buildtype=release'])

fs = import('fs')
cpp = meson.get_compiler('cpp')

# Results are promised bit for bit, so a multiply and an add are never fused.
add_project_arguments('-ffp-contract=off', language: 'cpp')
# g++ 12 raises these falsely inside fmt and std::string.
add_project_arguments(cpp.get_supported_arguments('-Wno-stringop-overflow', '-Wno-restrict'), language: 'cpp')

threads = dependency('threads')
fmt = dependency('fmt', version: '>=9', include_type: 'system')
json = dependency('nlohmann_json', include_type: 'system')
zlib = dependency('zlib')

mpi = dependency('ompi-c', required: get_option('mpi'), include_type: 'system')
has_mpi = mpi.found()
if has_mpi
  mpi = declare_dependency(dependencies: mpi, compile_args: '-DOMPI_SKIP_MPICXX')
endif

# Headers and libraries are separate dependencies, because the tests link the same objects to a simulated device.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
has_cuda = nvcc.found()
has_nccl = false
gpu_headers = []
gpu_libraries = []
if has_cuda
  # nvcc on PATH may be a wrapper script, so ask it where its toolkit is.
  dryrun = run_command(nvcc, '--dryrun', '-E', '-x', 'cu', '/dev/null', check: true).stderr()
  cuda_root = fs.parent(dryrun.split('#$ _HERE_=')[1].split('\n')[0])
  cuda_version = run_command(nvcc, '--version', check: true).stdout().split('release ')[1].split(',')[0]
  has_cuda = cuda_version.version_compare('>=12.1')
  if not has_cuda and (get_option('cuda').enabled() or get_option('nccl').enabled())
    error('The kernels need CUDA 12.1 or later, not @0@.'.format(cuda_version))
  elif not has_cuda
    warning('Building without CUDA: the kernels need 12.1 or later, not @0@.'.format(cuda_version))
  endif
endif
if has_cuda
  nccl_root = get_option('nccl_root') != '' ? get_option('nccl_root') : cuda_root
  gpu_headers = declare_dependency(
    compile_args: ['-isystem' + nccl_root / 'include', '-isystem' + cuda_root / 'include'])
  gpu_libraries += cpp.find_library('cudart', dirs: [cuda_root / 'lib64', cuda_root / 'lib'])

  has_nccl = cpp.has_header('nccl.h', dependencies: gpu_headers, required: get_option('nccl'))
  if has_nccl and fs.exists(nccl_root / 'lib/libnccl.so.2')
    # NCCL's wheel has no libnccl.so for find_library to find.
    gpu_libraries += declare_dependency(link_args: [nccl_root / 'lib/libnccl.so.2', '-Wl,-rpath,' + nccl_root / 'lib'])
  elif has_nccl
    gpu_libraries += cpp.find_library('nccl', dirs: nccl_root / 'lib64')
  endif
elif get_option('nccl').enabled()
  error('NCCL needs the CUDA Toolkit, which is disabled or was not found.')
endif
if not has_mpi and not has_nccl
  error('gradsync needs Open MPI or NCCL, and found neither.')
endif

summary({'MPI': has_mpi, 'CUDA': has_cuda, 'NCCL': has_nccl}, bool_yn: true, section: 'Backends')

root_include = include_directories('.')
public_include = include_directories('comm/include', 'reducer/include')

subdir('cuda_kernels')
subdir('comm')
subdir('reducer')

library_deps = [threads, fmt, json, zlib, mpi, comm_deps]
objects = static_library('gradsync_objects', comm_sources, reducer_sources,
  include_directories: [root_include, public_include], dependencies: [library_deps, gpu_headers],
  gnu_symbol_visibility: 'inlineshidden', pic: true)
libgradsync = shared_library('gradsync', kernel_objects, link_whole: objects, link_language: 'cpp',
  dependencies: [library_deps, gpu_libraries], soversion: 0)
gradsync_dep = declare_dependency(link_with: libgradsync, include_directories: public_include, dependencies: mpi)

subdir('tools')
if get_option('tests')
  subdir('tests')
endif
