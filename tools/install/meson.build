install_headers(public_headers, install_dir: header_dir)
install_headers(torch_headers, install_dir: header_dir / 'torch')
install_subdir('../traces', install_dir: get_option('datadir') / 'gradsync')
install_data('../../LICENSE', install_dir: get_option('datadir') / 'doc/gradsync')

pkg_config = find_program('pkg-config', 'pkgconf')
# What a program needs beside the static library. These are flags and not modules, because pkg-config would require
# private modules even of those who use the shared library.
private_libs = []
foreach module, name : {'spdlog': 'spdlog', 'fmt': 'fmt', 'libhwy': 'hwy', 'zlib': 'z'}
  flags = run_command(pkg_config, '--libs', module, check: false)
  private_libs += flags.returncode() == 0 ? flags.stdout().split() : ['-l' + name]
endforeach
# CMake would turn a -L for the toolkit into a RUNPATH, through which PyTorch could get the toolkit's NCCL.
private_libs += has_cuda ? [cuda_libdir / 'libcudart_static.a', '-lrt'] : []
private_libs += ['-lstdc++', '-lm', '-ldl', '-pthread']

# <gradsync/mpi.hpp> includes <mpi.h>, and whoever includes it calls MPI too.
import('pkgconfig').generate(name: 'gradsync', description: 'Averages gradients across ranks while backward is running',
  libraries: ['-L${libdir}', '-lgradsync'], libraries_private: private_libs, requires: has_mpi ? mpi_module : [],
  extra_cflags: has_mpi ? mpi_defines : [], install_dir: get_option('libdir') / 'pkgconfig')

mpi_flags = {}
foreach kind : ['cflags', 'libs']
  mpi_flags += {kind: has_mpi ? run_command(pkg_config, '--' + kind, mpi_module, check: true).stdout().split() : []}
endforeach
foreach file : ['gradsyncConfig.cmake', 'gradsyncConfigVersion.cmake']
  configure_file(input: file + '.in', output: file, install_dir: get_option('libdir') / 'cmake/gradsync',
    configuration: {
      'VERSION': meson.project_version(),
      'SOVERSION': soversion,
      'HAS_MPI': has_mpi.to_int(),
      'MPI_MODULE': mpi_module,
      'MPI_CFLAGS': ';'.join(mpi_flags['cflags'] + (has_mpi ? mpi_defines : [])),
      'MPI_LIBS': ';'.join(mpi_flags['libs']),
      'PRIVATE_LIBS': ';'.join(private_libs),
      'HAS_NCCL': has_nccl.to_int(),
      'LIBDIR_TO_INCLUDEDIR': relative_paths['includedir'],
    })
endforeach
