# The examples use the public headers only. Those for GPUs are libraries with a `main`, so that the tests can link them
# to the simulated device too.
add_languages('c', native: false)
example_headers = declare_dependency(include_directories: public_include, dependencies: [mpi, gpu_headers])

example = executable('train', 'train.cpp', dependencies: gradsync_dep)
fashion_mnist = executable('fashion_mnist', 'fashion_mnist/dataset.cpp', 'fashion_mnist/main.cpp',
  'fashion_mnist/network.cpp', dependencies: [gradsync_dep, threads, zlib])
elastic_example = executable('elastic', 'elastic.c', dependencies: gradsync_dep, override_options: 'c_std=c11')
if has_rpc
  pipeline = executable('pipeline', 'pipeline/main.cpp', dependencies: gradsync_dep)
endif

gpu_examples = {
  'flat_trainer': static_library('flat_trainer', 'flat_trainer.c', dependencies: example_headers,
    c_args: has_nccl ? '-DWITH_CUDA' : [], override_options: 'c_std=c11'),
}
if has_mpi and has_nccl
  gpu_examples += {'from_nccl': static_library('from_nccl', 'from_nccl.cpp', dependencies: example_headers)}
endif
gpu_example_programs = {}
foreach name, code : gpu_examples
  gpu_example_programs += {name: executable(name, link_whole: code, dependencies: [gradsync_dep, gpu_libraries])}
endforeach
