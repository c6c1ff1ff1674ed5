elastic_code = {}
foreach name, device : devices
  elastic_code += {name: static_library('elastic_job' + name, 'job.cpp', dependencies: headers,
    cpp_args: name == '' ? [] : '-DGRADSYNC_SIMULATED', override_options: quick)}
  elastic_job = executable('elastic-job' + name, link_whole: elastic_code[name], link_with: support, dependencies: device)
  gpu_check_programs += elastic_job
endforeach

elastic_campaign = files('recovery_campaign.py')
places = (has_ucx ? ['gradsync run', 'one host', 'namespaces'] : []) + (has_nccl ? ['nccl'] : [])
test('elastic faults', python, env: local, timeout: 900, priority: 1,
  args: [elastic_campaign, elastic_job, gradsync_command, '--count', '30', '--incidents', '3', '--timeout', '3',
         '--places', places])
test('elastic protocol', python, args: [run_unittest, files('test_protocol.py')], suite: 'model', env: local, timeout: 900)
