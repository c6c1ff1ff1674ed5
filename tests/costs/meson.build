# These are benchmarks, and so not tests.
executable('nccl-costs', 'nccl_costs.cpp', link_with: support, dependencies: [on_real_nccl, headers],
  build_by_default: false)
executable('start-costs', 'start_costs.cpp', dependencies: [gradsync_dep, fmt], build_by_default: false)
