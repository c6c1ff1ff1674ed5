kernel_objects = []
if has_cuda
  nvcc_args = ['-std=c++20', '-O3', '-lineinfo', '-ccbin', cpp.cmd_array()[-1], '-I' + meson.project_source_root(),
               '--expt-relaxed-constexpr', '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra']
  if cpp.get_id() == 'clang'
    # Clang finds hundreds of unused functions in the stubs that nvcc generates.
    nvcc_args += '-Xcompiler=-Wno-unused-function'
  endif
  if get_option('werror')
    nvcc_args += '-Werror=all-warnings'
  endif
  # Uncompressed, each architecture would add about 1.5 MB to every program.
  nvcc_args += ['-Xfatbin=-compress-all', '--threads=0']

  gpu_archs = get_option('gpu_archs')
  if gpu_archs == ['auto']
    known = run_command(nvcc, '--list-gpu-code', check: true).stdout().split()
    gpu_archs = []
    foreach arch : ['75', '80', '90', '100', '120']
      gpu_archs += 'sm_' + arch in known ? [arch] : []
    endforeach
    # PTX serves only GPUs at least as new as itself, and some GPUs, such as 110, lie between these two.
    ptx_archs = ['90', gpu_archs[-1]]
  else
    ptx_archs = [gpu_archs[-1]]
  endif
  summary('GPU architectures', gpu_archs, list_sep: ', ', section: 'Backends')
  gencode = []
  foreach arch : gpu_archs
    gencode += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
    gencode += arch in ptx_archs ? '-gencode=arch=compute_@0@,code=compute_@0@'.format(arch) : []
  endforeach

  # Meson puts ccache before the C++ compiler if it finds it.
  cached_nvcc = fs.name(cpp.cmd_array()[0]) == 'ccache' ? [cpp.cmd_array()[0], nvcc] : [nvcc]
  # A custom target, because Meson's own CUDA support does not rebuild when a header changes.
  kernel_objects += custom_target('kernels.cu.o', input: 'kernels.cu', output: 'kernels.cu.o', depfile: 'kernels.cu.d',
    command: [cached_nvcc, nvcc_args, gencode, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])
endif
