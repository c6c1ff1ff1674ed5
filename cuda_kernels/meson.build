kernel_objects = []
if has_cuda
  nvcc_args = ['-std=c++20', '-O3', '-lineinfo', '-ccbin', cpp.cmd_array()[-1], '-I' + meson.project_source_root(),
               '--expt-relaxed-constexpr', '-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra']
  if cpp.get_id() == 'clang'
    # It finds hundreds in the stubs that nvcc generates.
    nvcc_args += '-Xcompiler=-Wno-unused-function'
  endif
  if get_option('werror')
    nvcc_args += '-Werror=all-warnings'
  endif
  gencode = ['-gencode=arch=compute_@0@,code=compute_@0@'.format(get_option('gpu_archs')[-1])]
  foreach arch : get_option('gpu_archs')
    gencode += '-gencode=arch=compute_@0@,code=sm_@0@'.format(arch)
  endforeach
  # A custom target, because Meson's own CUDA support does not rebuild when a header changes.
  kernel_objects += custom_target('kernels.cu.o', input: 'kernels.cu', output: 'kernels.cu.o', depfile: 'kernels.cu.d',
    command: [nvcc, nvcc_args, gencode, '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@'])
endif
