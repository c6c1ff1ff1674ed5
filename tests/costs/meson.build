# A benchmark, and so not a test.
executable('nccl-costs', 'nccl_costs.cpp', link_with: support, dependencies: [on_real_nccl, headers],
  build_by_default: false)
