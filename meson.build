project('gradsync', 'cpp', version: '0.2.0', license: 'Apache-2.0', meson_version: '>=1.0.1',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'buildtype=release', 'unity=on', 'unity_size=32'])

fs = import('fs')
cpp = meson.get_compiler('cpp')

# Results are promised bit for bit, so a multiply and an add are never fused.
add_project_arguments('-ffp-contract=off', language: 'cpp')
# g++ 12 raises these falsely inside fmt and std::string.
add_project_arguments(cpp.get_supported_arguments('-Wno-stringop-overflow', '-Wno-restrict'), language: 'cpp')

threads = dependency('threads')
dl = cpp.find_library('dl')
fmt = dependency('fmt', version: '>=9', include_type: 'system')
json = dependency('nlohmann_json', include_type: 'system')
zlib = dependency('zlib')

# Intel's module is visible only to those who have loaded its environment, so it comes first.
mpi_modules = get_option('mpi_module') == 'auto' ? ['impi', 'ompi-c', 'mpich'] : [get_option('mpi_module')]
mpi = dependency(mpi_modules, method: 'pkg-config', include_type: 'system',
  required: get_option('mpi_module') == 'auto' or get_option('mpi').disabled() ? get_option('mpi') : true)
has_mpi = mpi.found()
mpi_module = has_mpi ? mpi.name() : ''
mpi_is_open_mpi = false
mpi_is_mpich = false
# Only MPI's C interface is used, and these leave its C++ bindings out of <mpi.h>.
mpi_defines = ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX']
if has_mpi
  mpi = declare_dependency(dependencies: mpi, compile_args: mpi_defines)
  mpi_is_open_mpi = cpp.get_define('OPEN_MPI', prefix: '#include <mpi.h>', dependencies: mpi) != ''
  mpi_is_mpich = cpp.get_define('MPICH_NAME', prefix: '#include <mpi.h>', dependencies: mpi) != ''
  summary('MPI module', mpi_module, section: 'Backends')
endif

ucx = dependency('ucx', version: '>=1.13', required: get_option('ucx'), include_type: 'system')
has_ucx = ucx.found()

# Headers and libraries are separate dependencies, because the tests link the same objects to a simulated device.
nvcc = find_program('nvcc', '/usr/local/cuda/bin/nvcc', required: get_option('cuda'))
has_cuda = nvcc.found()
has_nccl = false
gpu_headers = []
# The runtime is static, so that what we build also loads on a machine without CUDA.
cuda_runtime = []
# For programs that call NCCL themselves. The library and the command find it at run time.
nccl_library = []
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
  cuda_libdir = cuda_root / (fs.is_dir(cuda_root / 'lib64') ? 'lib64' : 'lib')
  cuda_runtime = [cpp.find_library('cudart_static', dirs: cuda_libdir), threads, dl, cpp.find_library('rt')]

  has_nccl = cpp.has_header('nccl.h', dependencies: gpu_headers, required: get_option('nccl'))
  if has_nccl
    # NCCL's wheel has no libnccl.so for find_library to find.
    nccl_path = run_command(cpp.cmd_array(), '-print-file-name=libnccl.so.2', check: true).stdout().strip()
    foreach folder : [nccl_root / 'lib64', nccl_root / 'lib']
      nccl_path = fs.exists(folder / 'libnccl.so.2') ? folder / 'libnccl.so.2' : nccl_path
    endforeach
    if not fs.is_absolute(nccl_path)
      error('nccl.h was found, but libnccl.so.2 was not. Set -Dnccl_root, or -Dnccl=disabled.')
    endif
    nccl_library = declare_dependency(link_args: [nccl_path, '-Wl,-rpath,' + fs.parent(nccl_path)])
  endif
elif get_option('nccl').enabled()
  error('NCCL needs the CUDA Toolkit, which is disabled or was not found.')
endif
gpu_libraries = [cuda_runtime, nccl_library]
if not has_mpi and not has_ucx and not has_nccl
  error('gradsync needs MPI, UCX or NCCL, and found none of them.')
endif

has_rpc = get_option('rpc').require(has_mpi, error_message: 'RPC and distributed autograd need MPI.').allowed()

summary({'MPI': has_mpi, 'UCX': has_ucx, 'CUDA': has_cuda, 'NCCL': has_nccl}, bool_yn: true, section: 'Backends')

# A wheel holds the Python package and nothing else.
installs_library = not get_option('wheel')
header_dir = get_option('includedir') / 'gradsync'
# It changes whenever a C++ struct grows. The C interface stays compatible all the same.
soversion = 2
relative_paths = {}
foreach to, from : {'libdir': 'bindir', 'includedir': 'libdir'}
  relative_paths += {to: run_command('realpath', '-m', '--relative-to', get_option('prefix') / get_option(from),
    get_option('prefix') / get_option(to), check: true).stdout().strip()}
endforeach

# A sanitizer's build compiles in a third of the time without optimisation. Loops over elements would then make its tests
# slow, so the targets that hold them take these options.
per_element = get_option('b_sanitize') != 'none' and get_option('optimization') == '0' ? ['optimization=1'] : []

root_include = include_directories('.')
public_include = include_directories('comm/include', 'reducer/include')

subdir('cuda_kernels')
subdir('comm')
subdir('reducer')

library_deps = [threads, dl, fmt, json, zlib, mpi, comm_deps]
# The Reducer's files come first, so that all that a hook calls is in one unity file and can be inlined.
objects = static_library('gradsync_objects', reducer_sources, comm_sources,
  include_directories: [root_include, public_include], dependencies: [library_deps, gpu_headers],
  link_whole: [host_kernels, nccl_loader], gnu_symbol_visibility: 'inlineshidden', pic: true)
exports = meson.current_source_dir() / 'tools/install/exports.map'
libgradsync = shared_library('gradsync', kernel_objects, link_whole: objects, link_language: 'cpp',
  dependencies: [library_deps, cuda_runtime], link_args: '-Wl,--version-script=' + exports, link_depends: exports,
  soversion: soversion, version: '@0@.0.0'.format(soversion), build_by_default: installs_library,
  install: installs_library)
libgradsync_static = static_library('gradsync', kernel_objects, link_whole: objects,
  build_by_default: installs_library, install: installs_library)
gradsync_dep = declare_dependency(link_with: libgradsync, include_directories: public_include, dependencies: mpi,
  version: meson.project_version())
meson.override_dependency('gradsync', gradsync_dep)

if get_option('wheel') or get_option('tests')
  subdir('tools/python')
endif
# A project that embeds the library does not need the command, or CLI11.
if installs_library and (not meson.is_subproject() or get_option('tests'))
  subdir('tools')
endif
if installs_library
  subdir('tools/install')
endif
if get_option('tests')
  subdir('tests')
endif
