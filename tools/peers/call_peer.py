"""Time a round trip of a host tensor with torch.distributed.rpc, between 2 processes. usage: call_peer.py BYTES"""

import json
import os
import sys
import tempfile
import time
from statistics import median

import torch
from torch.distributed import rpc


def echo(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensors


def work(rank: int, size_bytes: int, folder: str) -> None:
    torch.set_num_threads(1)
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/store")
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        tensors = (torch.ones(size_bytes, dtype=torch.uint8),) if size_bytes else ()
        times_ms = []
        for _ in range(550):
            began = time.perf_counter()
            rpc.rpc_sync("1", echo, tensors)
            times_ms.append((time.perf_counter() - began) * 1e3)
        print(json.dumps({"trip_ms": median(times_ms[50:])}))
    rpc.shutdown()


if __name__ == "__main__":
    os.environ |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(work, (int(sys.argv[1]), meeting), nprocs=2)
