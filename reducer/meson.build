public_headers += files('include/gradsync/autograd.hpp', 'include/gradsync/elastic.hpp',
  'include/gradsync/gradsync.h', 'include/gradsync/gradsync_mpi.h',
  'include/gradsync/parameter.hpp', 'include/gradsync/planning.hpp',
  'include/gradsync/reducer.hpp', 'include/gradsync/sharding.hpp', 'include/gradsync/torch.hpp',
  'include/gradsync/trace.hpp')
# The parts of <gradsync/torch.hpp>. They are installed but never compiled here, so the library needs no libtorch.
torch_headers = files('include/gradsync/torch/autograd_hooks.hpp', 'include/gradsync/torch/replica.hpp',
  'include/gradsync/torch/slot.hpp', 'include/gradsync/torch/synchroniser.hpp', 'include/gradsync/torch/tensors.hpp',
  'include/gradsync/torch/wrapper.hpp')

# What a hook calls comes first, so that it is in one unity file and can be inlined.
reducer_sources = files(
  'reducer.cpp', 'reducer_core.cpp', 'step.cpp',
  'step/step_runner.cpp',
  'buckets/bucketing.cpp', 'buckets/parameter_table.cpp', 'buckets/plan_file.cpp', 'buckets/setup_check.cpp',
  'buckets/shard_map.cpp',
  'storage/gradient_store.cpp',
  'reduction/hook_reduction.cpp', 'reduction/quantized_reduction.cpp', 'reduction/sparse_reduction.cpp',
  'reduction/sparse_table.cpp',
  'observe/trace_recorder.cpp',
  'elastic/elastic.cpp', 'elastic/elastic_core.cpp', 'elastic/elastic_watcher.cpp', 'elastic/kept_state.cpp',
  'c_api/boundary.cpp', 'c_api/elastic.cpp', 'c_api/group.cpp', 'c_api/reducer.cpp',
  'files/document.cpp', 'files/json.cpp',
  'trace/parse.cpp', 'trace/trace.cpp',
  'tuning/bench_report.cpp', 'tuning/cost.cpp', 'tuning/cost_model_file.cpp', 'tuning/fastest_plan.cpp',
  'tuning/interleaved_splitter.cpp', 'tuning/scaling.cpp',
  'tuning/log_tokenizer.cpp', 'tuning/nccl_json.cpp', 'tuning/nccl_placement.cpp', 'tuning/nccl_rows.cpp',
  'tuning/nccl_runs.cpp', 'tuning/nccl_text.cpp', 'tuning/played_steps.cpp', 'tuning/predict.cpp', 'tuning/sweep.cpp',
)
if has_rpc
  reducer_sources += files(
    'autograd/backward.cpp', 'autograd/contexts.cpp', 'autograd/engine.cpp', 'autograd/nodes.cpp', 'autograd/pass.cpp',
  )
endif
