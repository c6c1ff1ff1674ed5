reducer_sources = files(
  'bucket_allreduce.cpp',
  'bucket_queue.cpp',
  'gradients.cpp',
  'model.cpp',
  'plan.cpp',
  'reducer.cpp',
  'reducer_core.cpp',
  'used_map.cpp',
  'window.cpp',
  'trace/line_reader.cpp',
  'trace/parse.cpp',
  'trace/trace.cpp',
)
