foreach name : ['install', 'subproject', 'wheel']
  test(name, python, args: [run_unittest, files('test_@0@.py'.format(name))], suite: 'install', env: under_mpi,
    timeout: 1200, priority: 2)
endforeach
