install_headers(public_headers, install_dir: header_dir)
install_subdir('../traces', install_dir: get_option('datadir') / 'gradsync')
install_data('../../LICENSE', install_dir: get_option('datadir') / 'doc/gradsync')

# <gradsync/mpi.hpp> includes <mpi.h>, and whoever includes it calls MPI too.
import('pkgconfig').generate(name: 'gradsync', description: 'Averages gradients across ranks while backward is running',
  libraries: ['-L${libdir}', '-lgradsync'], requires: has_mpi ? mpi_module : [], install_dir: get_option('libdir') / 'pkgconfig',
  extra_cflags: has_mpi ? mpi_defines : [])

foreach file : ['gradsyncConfig.cmake', 'gradsyncConfigVersion.cmake']
  configure_file(input: file + '.in', output: file, install_dir: get_option('libdir') / 'cmake/gradsync',
    configuration: {
      'VERSION': meson.project_version(),
      'SOVERSION': soversion,
      'HAS_MPI': has_mpi.to_int(),
      'HAS_NCCL': has_nccl.to_int(),
      'LIBDIR_TO_INCLUDEDIR': relative_paths['includedir'],
    })
endforeach
