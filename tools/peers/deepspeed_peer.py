"""Times DeepSpeed's shared-memory allreduce as allreduce_peer.c times MPI's. Run it under Open MPI's mpirun.

The first run compiles DeepSpeed's operator. A call from Python adds about 2 us.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch


def main() -> None:
    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    # The address and the port only name its shared memory.
    port = str(os.getppid())
    os.environ.update(LOCAL_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=port, DS_ACCELERATOR="cpu")
    os.environ["PATH"] += f":{Path(sys.executable).parent}"
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    torch.set_num_threads(1)
    ShareMemCommBuilder().load(verbose=False).initialize(size, rank)
    allreduce = torch.ops.deepspeed.inference_all_reduce_

    def time_us(data: torch.Tensor) -> float:
        calls = 500 if data.nbytes <= 16 << 10 else 2 + (8 << 20) // data.nbytes
        allreduce(data)
        start = time.perf_counter()
        for _ in range(calls):
            allreduce(data)
        return (time.perf_counter() - start) / calls * 1e6

    times_us = {}
    for data in (torch.zeros(4**power) for power in range(13)):
        times_us[data.nbytes] = statistics.median([time_us(data) for _ in range(9)][2:])
    # It leaves its shared memory behind, and fails on finding it again.
    Path(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port}_{rank}").unlink()
    if rank == 0:
        print(json.dumps(times_us))


if __name__ == "__main__":
    main()
