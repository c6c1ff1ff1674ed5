# The checks that `run` executes, with the most informative first. `run` sets `here` and `gpus`, and gives each check
# its own shell and log. A check that exits with 77 is skipped.

# Each entry is NAME:LIMIT, with the limit in seconds. The function check_NAME runs the check.
checks=(
  kernels:40 replay:45 collectives:40 suite_2:100 lost_peer:75 memcheck:60 replay_bf16:60 replay_int8:45 flat_trainer:25
  from_nccl:25 recovery:75 drop_in:75 adapter:75 suite_1:40 suite_3:75 autograd:45 failures:75 racecheck:60 cases:90
)
speed_parts=(speed_kernels:60 speed_launch:40 speed_nccl:90 speed_allreduce:40 speed_shared:60 speed_inplace:60)

skip() { echo "$*" && exit 77; }
needs_python() { command -v python3 >/dev/null || skip 'needs python3'; }

# If there are fewer than $1 GPUs, lets the ranks share them by giving each a different NCCL_HOSTID. That tests the
# results, but not the bandwidth.
share_gpus_among() {
  ((gpus < $1)) || return 0
  export NCCL_HOSTID=gpu-check NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1
  export NCCL_MNNVL_ENABLE=0 NCCL_NVLS_ENABLE=0 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1
}

# on_ranks RANKS COMMAND...
on_ranks() {
  share_gpus_among "$1"
  mpirun --oversubscribe --bind-to none -n "$@"
}

# replay RANKS TRACE [OPTION...]
replay() {
  share_gpus_among "$1"
  gradsync replay "$here/traces/$2.jsonl" --backend nccl --compute none --ranks "$1" "${@:3}"
}

# sanitize TOOL runs the kernels' tests under compute-sanitizer, which comes with the CUDA Toolkit.
sanitize() {
  PATH+=:${CUDA_HOME:-/usr/local/cuda}/bin
  command -v compute-sanitizer >/dev/null || skip 'needs compute-sanitizer'
  compute-sanitizer --tool "$1" --error-exitcode 1 kernels
}

check_kernels() { kernels; }
check_memcheck() { sanitize memcheck; }
check_racecheck() { sanitize racecheck; }
check_replay() { replay 2 resnet50; }
check_replay_bf16() { replay 3 llama-135m-bf16 --storage staged --deterministic; }
check_replay_int8() { replay 2 densenet121 --wire-dtype int8 --sharded --shard-rule whole-parameters --overlap-forward; }

check_collectives() {
  share_gpus_among 2
  gradsync bench allreduce reduce-scatter allgather broadcast barrier --backend nccl -f 64 -n 2 --runs 1
}

# NCCL takes a second or more to create a communicator. Most tests share one, but each test that fails a group creates
# its own, so the suite checks exclude those tests. check_failures runs them later.
failing_group_tests='Failures.*:Errors.*:CommHooks.One*'
check_suite_1() { on_ranks 1 suite "--gtest_filter=*/nccl-$failing_group_tests"; }
check_suite_2() { on_ranks 2 suite "--gtest_filter=*/nccl:*/mpi_device-$failing_group_tests"; }
check_suite_3() { on_ranks 3 suite '--gtest_filter=Reductions.*/nccl_small_rounds:Results.*/nccl_small_rounds:Combinations.*/nccl:*Streams.*/nccl'; }
check_failures() { on_ranks 2 suite '--gtest_filter=Failures.*/nccl:Errors.*/nccl:CommHooks.One*/nccl'; }
check_autograd() { on_ranks 3 autograd '--gtest_filter=*/device'; }

# The examples need a GPU for each rank. With too few, flat_trainer would train on the CPU.
check_flat_trainer() {
  local output
  output=$(on_ranks $((gpus < 2 ? 1 : 2)) flat_trainer) || { echo "$output" && return 1; }
  echo "$output"
  [[ $output == *' over nccl:'* ]] || { echo 'it did not use NCCL' && return 1; }
}
check_from_nccl() { on_ranks $((gpus < 2 ? 1 : 2)) from_nccl; }

check_lost_peer() {
  needs_python
  share_gpus_among 3
  python3 "$here/campaign.py" job --backends nccl --faults killed asleep --phases 'in a bucket' --runs 2 --most-ranks 3 \
    --timeout 15 --parallel 1
}

check_recovery() {
  needs_python
  share_gpus_among 3
  python3 "$here/elastic/recovery_campaign.py" elastic-job gradsync --places nccl --faults killed throwing --count 3 --incidents 3 \
    --most-ranks 3 --timeout 20 --parallel 1
}

check_cases() {
  needs_python
  # The largest case has 4 ranks.
  share_gpus_among 4
  python3 "$here/check_cases.py" --mpirun gradsync "$here/cases" -- --backend nccl --deterministic
}

needs_torch() { python3 -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null || skip 'needs PyTorch with CUDA'; }

# This runs an unmodified script with SyncBatchNorm twice: with DDP on PyTorch's NCCL backend, and on gradsync.
check_drop_in() {
  needs_torch
  share_gpus_among 2
  PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} RANKS_THROUGH=as-own-host python3 -m unittest test_drop_in.PlainScript
}

check_adapter() {
  needs_torch
  share_gpus_among 2
  PYTHONPATH=$here/python${PYTHONPATH:+:$PYTHONPATH} python3 -m torch.distributed.run --nproc-per-node 2 \
    --master-addr 127.0.0.1 --no-python as-own-host python3 "$here/python/run_unittest.py" "$here/python/test_torch.py"
}

# measure PART runs that part of the benchmark. A missed target is only printed, but a benchmark error is a failure.
measure() {
  needs_python
  unset NCCL_CHECK_POINTERS OMPI_MCA_btl_vader_single_copy_mechanism
  share_gpus_among 2
  # The benchmark exits with 1 for both a missed target and an error, but writes to stderr only for an error.
  local errors
  { errors=$(python3 "$here/peers/benchmark.py" --programs "$here/bin" --parts "$1" 2>&1 >&3); } 3>&1 && return
  (($? == 1)) && [[ -z $errors ]] || { echo "$errors" && return 1; }
}

check_speed_kernels() { measure kernels; }
check_speed_launch() { measure launch; }
check_speed_nccl() { measure nccl; }
check_speed_allreduce() { measure allreduce; }
check_speed_shared() { measure shared; }
check_speed_inplace() { measure inplace; }
