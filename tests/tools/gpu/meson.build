counters = []
foreach name, device : devices
  counters += executable('count-gpus' + name, '../../../tools/gpu/count_gpus.c', link_language: 'cpp', dependencies: device)
endforeach

test('gpu-check', python, args: [run_unittest, files('test_gpu_check.py')], suite: 'gpu-check', timeout: 600,
  depends: [counters, peers, modules, gpu_check_programs, gradsync_command, simulated_command,
            gpu_example_programs['flat_trainer'], gpu_example_programs['from_nccl']],
  env: {'BUILD': meson.project_build_root(), 'PYTHONDONTWRITEBYTECODE': '1'})
